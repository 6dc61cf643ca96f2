"""The one place where a prompt is rendered."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from dspy.lm15 import Message

from tapp_dspy.prefix import layout
from tapp_dspy.templates import DELIMITER, Template

type Turn = dict[str, str]


@dataclass(frozen=True)
class Prompt:
    """Cross-task demonstrations, then the target's definition, its own examples and its input.

    With a `template` it is in FLAN's form, which words each example in full and lists `choices`.
    """

    system: ClassVar[None] = None  # with `messages`, what DSPy's adapter callbacks read

    demos: tuple[str, ...]
    definition: str
    shots: tuple[tuple[str, str], ...]
    input: str
    lead_in: str = ""
    template: Template | None = None
    choices: tuple[str, ...] = ()

    def render_parts(self) -> tuple[str, str, str]:
        """Return the text that all tasks share, that this task's rows share, and the row's own."""
        prefix = "".join(demo + self._separator for demo in self.demos)
        shots = "".join(self._format_shot(*shot) + self._separator for shot in self.shots)
        shots += self.lead_in
        if self.template is None:
            task = layout.format_definition(self.definition) + shots
            return prefix, task, layout.format_input(self.input)
        head, row = self.template.format_question(self.definition, self.input, self.choices)
        return prefix, shots + head, row

    def render_turns(self, *, prefill: bool = False) -> list[Turn]:
        """Return the chat form, in which each example's output is an assistant turn.

        With `prefill`, "Output:" starts each assistant turn, and the model continues the last one.
        """
        if self.template:
            return [{"role": "user", "content": self.text}]
        texts = [self._format_shot(*shot) for shot in self.shots]
        texts.append(self.lead_in + layout.format_input(self.input))
        texts[0] = layout.format_definition(self.definition) + texts[0]
        turns = [turn for text in (*self.demos, *texts) for turn in _split_example(text, prefill)]
        return turns if prefill else turns[:-1]

    @property
    def text(self) -> str:
        return "".join(self.render_parts())

    @property
    def messages(self) -> tuple[Message, ...]:
        return (Message.user(self.text),)

    @property
    def example_count(self) -> int:
        return len(self.demos) + len(self.shots)

    @property
    def stop_sequences(self) -> tuple[str, ...]:
        """What a model writes when it has finished its answer and starts another example."""
        return (*layout.STOP_SEQUENCES, DELIMITER) if self.template else layout.STOP_SEQUENCES

    def truncate_demos(self, excess_tokens: int = 0) -> Self:
        """Drop the last demonstration, and any more that `excess_tokens` proves must go too.

        The prefix is dropped before the task's own examples, which teach the model more.
        """
        demos, shots = list(self.demos), list(self.shots)
        while demos or shots:
            dropped = demos.pop() if demos else self._format_shot(*shots.pop())
            # No token is shorter than a byte, so this never drops one too many.
            excess_tokens -= len((dropped + self._separator).encode())
            if excess_tokens <= 0:
                break
        return replace(self, demos=tuple(demos), shots=tuple(shots))

    @property
    def _separator(self) -> str:
        return DELIMITER if self.template else layout.BLANK_LINE

    def _format_shot(self, text: str, answer: str) -> str:
        if self.template is None:
            return layout.format_example(text, answer)
        return self.template.format_demo(self.definition, text, answer, self.choices)


def _split_example(text: str, prefill: bool) -> tuple[Turn, Turn]:
    request, cue, answer = text.rpartition(layout.OUTPUT_CUE)
    user, assistant = (request, cue + answer) if prefill else (request + cue, answer)
    return {"role": "user", "content": user}, {"role": "assistant", "content": assistant.strip()}
