"""Opens a comparison's journal, unless its results came from other models, data or code."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dspy

from tapp_dspy.comparison.problems import Problem
from tapp_dspy.comparison.sources import hash_dependencies
from tapp_dspy.errors import TappError
from tapp_dspy.execution.journal import JobResult, Journal, open_journal
from tapp_dspy.execution.output_directory import SettingsChangedError, find_changed_settings
from tapp_dspy.utils.files import write_atomic
from tapp_dspy.utils.text import hash_text
from tapp_dspy.utils.validation import read_json

FLAGS_FILE = "flags.json"
_REMEDY = "restore them, or choose another --out"
_SETTING_FLAGS = {"model": "--model or --max-tokens", "problems": "--data, --tasks or --instances"}
_AUXILIARY_FLAGS = {"chat model": "--chat-model", "proposer": "--proposer or --proposer-tokens"}


@contextmanager
def open_comparison_journal(
    path: Path,
    problems: Sequence[Problem],
    lm: dspy.BaseLM,
    auxiliary_lms: Mapping[str, dspy.BaseLM | None],
    **settings: int,
) -> Iterator[Journal]:
    """Open the journal at `path`. A later run may add `auxiliary_lms`, but not change them."""
    digests = {problem.name: problem.compute_digest() for problem in problems}
    flags = _describe_flags(problems, lm) | {f"--{name}": settings[name] for name in settings}
    flags_path = path.with_name(FLAGS_FILE)
    with ExitStack() as stack:
        try:
            header = {"model": _describe_lm(lm), "problems": digests, **settings}
            journal = stack.enter_context(open_journal(path, header))
        except SettingsChangedError as error:
            changed = (
                find_changed_settings(read_json(flags_path), flags) if flags_path.exists() else []
            )
            changed = changed or [_SETTING_FLAGS.get(name, f"--{name}") for name in error.names]
            raise SettingsChangedError(path.parent, changed, _REMEDY) from None
        write_atomic(flags_path, [json.dumps(flags)])
        for role, model in auxiliary_lms.items():
            if model and _has_changed(journal, role, {"model": _describe_lm(model)}):
                raise SettingsChangedError(path.parent, [_AUXILIARY_FLAGS[role]], _REMEDY)
        for problem in problems:
            code = {"code": problem.compute_code_digest(), "helpers": hash_dependencies(problem)}
            if any(
                digest and _has_changed(journal, f"{problem.name} {name}", {"digest": digest})
                for name, digest in code.items()
            ):
                raise TappError(
                    f"The program or metric of {problem.name} has been edited since the stored "
                    "results were scored: use another directory."
                )
        yield journal


def _describe_flags(problems: Sequence[Problem], lm: dspy.BaseLM) -> dict[str, Any]:
    """Break the journal's digests down by flag. This only explains a refusal."""
    signatures = [step.signature for problem in problems for step in problem.program.predictors()]
    rows = [row for problem in problems for split in problem.splits for row in split]
    return {
        "--model": [lm.model, lm.kwargs.get("temperature")],
        "--max-tokens": lm.kwargs.get("max_tokens"),
        "--instruction, --choices or --signature": hash_text(repr(signatures)),
        "--data, --tasks or a column": hash_text(repr(sorted(str(row.toDict()) for row in rows))),
        "--instances": max(len(problem.test) for problem in problems),
    }


def _describe_lm(lm: dspy.BaseLM) -> list[Any]:
    return [lm.model, lm.kwargs.get("max_tokens"), lm.kwargs.get("temperature")]


def _has_changed(journal: Journal, key: str, value: dict[str, Any]) -> bool:
    """Store `value` if `key` is new. Return whether the stored value differs."""
    if not (stored := journal.get(key)):
        journal.append(stored := JobResult(key, value))
    return stored.result != value
