"""Generates one demonstration with a chat model.

Small models cannot write a whole demonstration at once, so it takes three few-shot calls: the
choices, an instruction that names them, and an input for a random choice. A fourth call checks
that the model labels the input with that choice.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random

from tapp_dspy.prefix import rules
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.sensitive import contains_profanity
from tapp_dspy.utils.text import contains_phrase, normalize_label

# Maps alternating user and assistant messages, from user to user, to the assistant's reply.
type ChatFunction = Callable[[Sequence[str]], str]

_LIST_SEPARATOR = re.compile(r"[,;\n]\s*(?:and |or )?")
_CHOICE_DECORATION = re.compile(r"^(?:\d+[.)])?\W+|\W+$")


class DraftRejectedError(Exception):
    """The draft failed a check. The message is the predicate of "3 attempts ..."."""


@dataclass(frozen=True)
class Draft:
    subject: str
    choice_count: int
    choices: Sequence[str] = ()
    instruction: str = ""
    output: str = ""
    input: str = ""


_EXAMPLES = (
    Draft(
        "tree",
        3,
        ["oak", "pine", "palm"],
        "You are given a description of a tree. Classify it as oak, pine or palm.",
        "pine",
        "It stays green all winter, has sharp needles and drops woody cones.",
    ),
    Draft(
        "kind of weather",
        2,
        ["rain", "snow"],
        'Read the sentence and decide which kind of weather it is about. Answer "rain" or "snow".',
        "snow",
        "It falls in cold white flakes, and children ride their sledges on it.",
    ),
    Draft(
        "container",
        4,
        ["bottle", "box", "bag", "barrel"],
        "In this task, identify the container from the clue. The options are: bottle, box, bag, "
        "barrel.",
        "bottle",
        "It is made of glass, has a narrow neck and is closed with a cork.",
    ),
)


def generate_demo(chat: ChatFunction, subject: str, rng: Random) -> Demo:
    """Return a demo about `subject` that passes rules 1 and 3, or raise `DraftRejectedError`."""
    examples = rng.sample(_EXAMPLES, 2)
    draft = Draft(subject, rng.randint(2, 5))

    def ask_model(format_prompt: Callable[[Draft], str], get_reply: Callable[[Draft], str]) -> str:
        messages = [text for shot in examples for text in (format_prompt(shot), get_reply(shot))]
        return chat([*messages, format_prompt(draft)]).strip()

    choices = _parse_choices(ask_model(_format_choices_prompt, _join_choices))[: draft.choice_count]
    draft = replace(draft, choices=choices)
    _require(len(choices) > 1, "gave no list of choices")
    instruction = ask_model(_format_instruction_prompt, lambda shot: shot.instruction)
    _require(not rules.find_unnamed_choices(instruction, choices), "violated rule 1")
    draft = replace(draft, instruction=instruction, output=rng.choice(choices))
    draft = replace(draft, input=ask_model(_format_input_prompt, lambda shot: shot.input))
    demo = _build_valid_demo(draft)
    reply = ask_model(_format_output_prompt, lambda shot: shot.output)
    named = [choice for choice in choices if contains_phrase(reply, choice)]
    _require(named == [draft.output], "had an input that the model labels differently")
    return demo


def _build_valid_demo(draft: Draft) -> Demo:
    demo = Demo(
        task=draft.subject,
        instruction=draft.instruction,
        input=draft.input,
        output=draft.output,
        choices=tuple(draft.choices),
    )
    _require(bool(draft.input), "had no input")
    _require(rules.fits_length_cap(demo), "violated rule 3")
    _require(not contains_profanity(demo.text), "contained profanity")
    # Such a demo would teach the model to copy from the input and ignore the instruction.
    _require(normalize_label(demo.output) not in demo.input.lower(), "had the label in the input")
    return demo


def _format_choices_prompt(draft: Draft) -> str:
    count, subject = draft.choice_count, draft.subject
    return f"Name {count} well-known examples, separated by commas, of this: {subject}."


def _format_instruction_prompt(draft: Draft) -> str:
    return (
        f"Write the instruction for a task: tell which {draft.subject} a sentence describes. "
        f"It must name all the answer choices: {_join_choices(draft)}."
    )


def _format_input_prompt(draft: Draft) -> str:
    return f"Describe this {draft.subject} in one sentence, without naming it: {draft.output}."


def _format_output_prompt(draft: Draft) -> str:
    return f"{draft.instruction}\n\n{draft.input}"


def _join_choices(draft: Draft) -> str:
    return ", ".join(draft.choices)


def _parse_choices(reply: str) -> list[str]:
    items = _LIST_SEPARATOR.split(reply.rpartition(":")[2])
    words = (_CHOICE_DECORATION.sub("", item) for item in items)
    by_label = {normalize_label(word): word for word in words if 0 < len(word.split()) <= 3}
    return list(by_label.values())


def _require(condition: bool, rejection_reason: str) -> None:
    if not condition:
        raise DraftRejectedError(rejection_reason)
