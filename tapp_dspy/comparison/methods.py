"""A method is a starting program, optionally with an optimizer and a number of labels."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import dspy

from tapp_dspy.adapters.field_specs import get_field_specs
from tapp_dspy.comparison.optimizers import OPTIMIZERS, PROPOSING_OPTIMIZERS
from tapp_dspy.errors import TappError
from tapp_dspy.prefix.selection import SelectionConfig
from tapp_dspy.teleprompt.teleprompter import TAPPTeleprompter
from tapp_dspy.utils.dspy_compat import magicattr

REFERENCE = "tapp"
STARTS = {
    "predict": "Stock dspy.Predict, with its best adapter.",
    "cot": "Stock dspy.ChainOfThought, with its best adapter.",
    REFERENCE: "TAPP with the built-in prefix, as in tapp run.",
    "no-prefix": "TAPP's prompt layout and scoring, with no prefix.",
    "chat-predict": "Stock dspy.Predict on the chat model.",
    "chat-cot": "Stock dspy.ChainOfThought on the chat model.",
}


@dataclass(frozen=True)
class Method:
    start: str
    optimizer: str | None = None
    labels: int = 0

    def __post_init__(self) -> None:
        _check_name("starting program", self.start, STARTS)
        if self.optimizer is not None:
            _check_name("optimizer", self.optimizer, OPTIMIZERS)
            if self.labels < 2:
                raise TappError(f"labels must be at least 2 for an optimizer, got {self.labels}.")

    @classmethod
    def from_name(cls, name: str) -> Method:
        """Parse a `name` such as `tapp` or `predict+mipro@16`."""
        if match := re.fullmatch(r"(.+)\+(.+)@(\d+)", name):
            return cls(match[1], match[2], int(match[3]))
        return cls(name)

    def __str__(self) -> str:
        return f"{self.start}+{self.optimizer}@{self.labels}" if self.optimizer else self.start

    @property
    def is_stock(self) -> bool:
        return self.start not in (REFERENCE, "no-prefix")

    @property
    def uses_chat_model(self) -> bool:
        return self.start.startswith("chat-")

    @property
    def uses_proposer(self) -> bool:
        return self.optimizer in PROPOSING_OPTIMIZERS

    def prepare_program(self, program: dspy.Module) -> dspy.Module:
        """Return a copy of the stock `program`, converted to this method's starting program."""
        if self.is_stock:
            return _add_reasoning(program) if self.start.endswith("cot") else program.deepcopy()
        k = SelectionConfig().k if self.start == REFERENCE else 0
        return TAPPTeleprompter(k, convert=_find_convertible_steps(program)).compile(program)


def methods_of(
    starts: Sequence[str], optimizers: Sequence[str] = (), labels: Sequence[int] = ()
) -> list[Method]:
    """Return `starts`, then all but chain of thought with each of `optimizers` and `labels`."""
    optimized = (
        Method(start, optimizer, count)
        for start in starts
        if not start.endswith("cot")
        for optimizer in optimizers
        for count in labels
    )
    return [*map(Method, starts), *optimized]


def _find_convertible_steps(program: dspy.Module) -> list[str]:
    """Return the names of the steps that TAPP supports. Those with media inputs stay stock."""
    names, cause = [], "It has no dspy.Predict."
    for name, step in program.named_sub_modules(dspy.Predict):
        if type(step) is dspy.Predict:
            try:
                get_field_specs(step.signature)
                names.append(name.removeprefix("self."))
            except TappError as error:
                cause = str(error)
    if not names:
        raise TappError(f"No step of the program can be converted to TAPP. {cause}")
    return names


def _add_reasoning(program: dspy.Module) -> dspy.Module:
    if isinstance(program, dspy.Predict):
        return dspy.ChainOfThought(program.signature, **program.config)
    program = program.deepcopy()
    reasoning = {id(step.predict) for _, step in program.named_sub_modules(dspy.ChainOfThought)}
    for name, predictor in list(program.named_sub_modules(dspy.Predict)):
        if id(predictor) not in reasoning:
            magicattr.set(program, name.removeprefix("self."), _add_reasoning(predictor))
    return program


def _check_name(kind: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise TappError(f"There is no {kind} {name!r}: try {', '.join(known)}.")
