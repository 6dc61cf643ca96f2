"""The first two stages of reading a reply: remove its reasoning, then its wrapping.

Field parsers do the third stage. Text that also occurs in the input is never taken for wrapping.
"""

from collections.abc import Sequence

import regex

from tapp_dspy.utils.text import REASONING_TAGS, truncate_at_stop

_OUTPUT_CUE = r"[*_#>\s]*(?:{})[*_]*(?:\s?[:\uff1a](?:[*_]+(?=\s|$))?[ \t]*|(?<=#.*)\n)"
_ECHOED_PROMPT = regex.compile(
    r"(?P<gap>\s*)(?:\**Definition:.*?\n)?\**Input:\**(?P<input>.*?)\n(?=\**Output\**:)", regex.S
)
_REMARK = regex.compile(
    r"(?:(?:sure(?: thing)?|certainly|of course|absolutely|okay|ok)[!,.]\s*)?"
    r"(?:here|below)(?: is| are|['\u2019]s) (?:the|your|an?|some)\b[^\n:]{0,100}:(?:\s+|$)"
    r"|(?:sure|certainly|of course)[!,.](?:[^\n]{0,100}:)?[ \t]*\n\s*(?=\S)",
    regex.I,
)
_LEAD_IN = regex.compile(r"[^\n]*[:\uff1a]|(?:sure|certainly|of course|okay|ok)[!.]", regex.I)
_NEXT_EXAMPLE = regex.compile(r"\n[*_#]+ ?(?:Definition|Input)[*_]*:.*", regex.S)
_END_TOKENS = regex.compile(r"(?:<\|\w+\|>|</s>|<end_of_turn>|[\s\u200b\ufeff])+$", regex.REVERSE)
_NON_ANSWER = regex.compile(
    r"(?:(?:i['\u2019]m |i am )?sorry, )?(?:but )?i (?:can['\u2019]t|cannot|am unable to) "
    r"(?:(?:help|assist|comply) with (?:that|this)(?: request)?|tell)\.?|(?:Definition|Input): .*",
    regex.I,
)
_FENCE = regex.compile(r"(?P<ticks>`{3,})(?:[\w+#-]*[ \t]*\n)?(?P<body>.*?)\s*(?P=ticks)", regex.S)
_DELIMITER_PAIRS = (
    *((mark, mark) for mark in ("***", "**", "*", "`", '"', "'", "\uff02")),
    ("<answer>", "</answer>"),
    *zip("“‘„„‚«»‹「『《〈【”", "”’“”‘»«›」』》〉】”", strict=True),  # noqa: RUF001
)
_FULL_STOPS = regex.compile(r"[\p{Sentence_Terminal}\s]+$", regex.REVERSE)


def extract_answer(
    reply: str, stops: Sequence[str], field_name: str = "output", input_text: str = ""
) -> tuple[str, bool]:
    """Return the answer in `reply`, and whether one of `stops` ended it.

    The stop strings are applied here too, because not every server honors them.
    """
    text = _remove_echo(remove_reasoning(reply, input_text), field_name, input_text)
    text, stopped = truncate_at_stop(text, stops)
    for ending in (_NEXT_EXAMPLE, _END_TOKENS):
        if (found := ending.search(text)) and (found[0].strip() or "\0") not in input_text:
            text = text[: found.start()]
    text = text.strip()
    if _NON_ANSWER.fullmatch(text) and text not in input_text:
        return "", stopped
    if (remark := _REMARK.match(text)) and remark[0].strip() not in input_text:
        text = text[remark.end() :]
    fence = _FENCE.fullmatch(text)
    if fence and fence["ticks"] not in fence["body"] and text not in input_text:
        text = fence["body"].strip("\n")
    return text, stopped


def remove_reasoning(reply: str, input_text: str = "") -> str:
    """Return what follows the reasoning in `reply`, which is nothing if it never ends."""
    for opening, closing in REASONING_TAGS:
        # A chat template may have opened the block, so that the reply has only the closing tag.
        while reply.lstrip().startswith(opening) or (
            closing in reply and closing not in input_text
        ):
            reply = reply.partition(closing)[2].lstrip()
    return reply


def remove_delimiters(text: str, input_text: str = "") -> str:
    """Remove the quotes and Markdown emphasis that enclose the whole of `text`."""
    for opening, closing in _DELIMITER_PAIRS:
        if text.startswith(opening) and text.endswith(closing) and text not in input_text:
            inner = text[len(opening) : -len(closing)]
            if inner and opening not in inner and closing not in inner:
                return remove_delimiters(inner.strip(), input_text)
    return text


def remove_punctuation(text: str) -> str:
    """Remove enclosing delimiters and final full stops, in any script and either order."""
    while (bare := remove_delimiters(_FULL_STOPS.sub("", text, count=1).strip())) != text:
        text = bare
    return text


def find_fenced_block(text: str) -> str:
    """Return the body of the only Markdown fence in `text`, or else `text`."""
    fences = _FENCE.findall(text) if text[:1] not in ("[", "{", '"') else []
    return str(fences[0][1]).strip() if len(fences) == 1 else text


def _remove_echo(text: str, field_name: str, input_text: str) -> str:
    """Remove the model's repetition of the prompt's last lines."""
    echo = _ECHOED_PROMPT.match(text)
    # After a line break, another input is the model's own next example, and not an echo.
    if echo and ("\n" not in echo["gap"] or echo["input"].split() == input_text.split()):
        text = text[echo.end() :]
    lead, found, rest = text.partition("\nOutput:")
    if found and (lead.split() == input_text.split() or _LEAD_IN.fullmatch(lead.strip())):
        text = found + rest
    names = f"output|answer|{regex.escape(field_name).replace('_', '[_ ]')}"
    cue = regex.match(_OUTPUT_CUE.format(names), text, regex.I)
    return text[cue.end() :] if cue and not input_text.startswith(text.strip()) else text
