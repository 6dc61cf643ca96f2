"""The `Prefix` type and its JSON format."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from tapp_dspy.errors import TappError
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.utils.files import write_atomic
from tapp_dspy.utils.validation import read_json, validate_model

_OPTIONAL_KEYS = ("open_demos", "form_demos", "not_for")


class Prefix(BaseModel):
    """The demonstrations that are prepended to every request. `Prefix()` has none.

    `open_demos`, if there are any, replace `demos` for a free-text output, and `form_demos`
    replace both for an output of the form that is their key, such as "list" or "record".
    A model whose lowercase name contains one of `not_for` gets no demonstrations.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1, 2] = 1  # format 2 adds `form_demos`
    demos: tuple[Demo, ...] = ()
    open_demos: tuple[Demo, ...] = ()
    form_demos: dict[str, tuple[Demo, ...]] = {}
    not_for: tuple[str, ...] = ()
    source: dict[str, Any] = {}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Migrate a pickle of format 1."""
        super().__setstate__({**state, "__dict__": {"form_demos": {}, **state["__dict__"]}})

    @classmethod
    def default(cls) -> Self:
        """Return the built-in prefix, which is model-written and was chosen on train tasks."""
        return cls.load(Path(__file__).with_name("default.json"))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read `path`, in this package's format or in the paper's: `{"demo": [text, ...]}`."""
        return cls.from_dict(read_json(Path(path).expanduser()), str(path))

    @classmethod
    def from_dict(cls, data: Any, location: str = "The prefix") -> Self:
        if not isinstance(data, dict) or not {"demos", "demo"} & data.keys():
            raise TappError(f"{location} has no `demos`, so it is not a prefix.")
        if "demos" not in data:
            return cls(demos=_parse_paper_demos(data, location))
        if isinstance(version := data.get("format"), int) and version > 2:
            raise TappError(f"{location} has format {version}: upgrade tapp-dspy.")
        return validate_model(cls, data, location)

    def for_model(self, model: str) -> Prefix:
        return Prefix() if any(name in model.lower() for name in self.not_for) else self

    def for_chat(self) -> Prefix:
        """Return this prefix with `open_demos` reversed, so that the short answers come last.

        A small chat model imitates its last turn: after a rewriting task it copies its input.
        """
        return self.model_copy(update={"open_demos": self.open_demos[::-1]})

    def get_demos(self, *, categorical: bool, form: str = "") -> tuple[Demo, ...]:
        if demos := self.form_demos.get(form):
            return demos
        return self.demos if categorical else self.open_demos or self.demos

    def to_dict(self) -> dict[str, Any]:
        unused = {name for name in _OPTIONAL_KEYS if not getattr(self, name)}
        data = self.model_dump(mode="json", exclude=unused, exclude_none=True)
        return data | {"format": 2 if self.form_demos else 1}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, ensure_ascii=False)

    def save(self, path: str | Path) -> None:
        write_atomic(Path(path).expanduser(), [self.to_json(), "\n"])


class _PaperFile(BaseModel):
    demo: list[str]


def _parse_paper_demos(data: Any, location: str) -> tuple[Demo, ...]:
    texts = validate_model(_PaperFile, data, location).demo
    for number, text in enumerate(texts, 1):
        if "\nOutput:" not in text:
            raise TappError(f"{location} has no `Output:` line in demonstration {number}.")
    return tuple(map(Demo.from_text, texts))
