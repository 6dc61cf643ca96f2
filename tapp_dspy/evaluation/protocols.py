"""Converts an instance to a `TAPP` call, and the completion to a prediction."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from tapp_dspy.adapters.field_specs import OutputFieldSpec, build_text_signature, get_field_specs
from tapp_dspy.adapters.lm_calls import MAX_ANSWER_TOKENS
from tapp_dspy.adapters.prompt import Prompt
from tapp_dspy.data.task import Task
from tapp_dspy.evaluation.baselines import get_named_choices
from tapp_dspy.evaluation.conditions import Condition, Decoding
from tapp_dspy.module import TAPP
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.layout import BLANK_LINE
from tapp_dspy.prefix.prefix import Prefix
from tapp_dspy.prefix.tokens import count_tokens
from tapp_dspy.templates import Template, format_options
from tapp_dspy.utils.text import hash_text

Shot = tuple[str, str]  # a few-shot example's input and answer

_get_signature = lru_cache(maxsize=1024)(build_text_signature)
_count_tokens = lru_cache(maxsize=1024)(count_tokens)


@dataclass(frozen=True)
class Query:
    """The arguments of one `TAPP` call."""

    definition: str
    input: str
    demos: tuple[Demo, ...] = ()
    shots: tuple[Shot, ...] = ()
    choices: tuple[str, ...] = ()
    lead_in: str = ""
    template: str | None = None
    decoding: Decoding = "choices"

    @classmethod
    def from_condition(
        cls,
        condition: Condition,
        task: Task,
        text: str,
        demos: Sequence[Demo],
        shots: Sequence[Shot],
    ) -> Self:
        """Build the query of `condition` for the input `text` of `task`."""
        template, decoding = condition.template, condition.decoding
        named = get_named_choices(task) if template or condition.declares_choices else ()
        if template:
            options = format_options(() if decoding == "rank" else named)
            parsed = Template.from_name_or_text(template)
            template = parsed.partial(task=task.name, options=options).text
        declared = named if condition.declares_choices else ()
        return cls(task.definition, text, (*demos,), (*shots,), declared, "", template, decoding)

    def module(self) -> TAPP:
        return _build_module(replace(self, input=""))

    def get_inputs(self) -> dict[str, Any]:
        return {"input": self.input}

    @property
    def field_spec(self) -> OutputFieldSpec:
        return get_field_specs(_get_signature(self.definition, self.choices))[0]

    def build_prompt(self) -> Prompt:
        module = self.module()
        return module.get_adapter_config().build_prompt(
            self.field_spec, module.demos, self.get_inputs()
        )

    def prompt(self) -> str:
        return self.build_prompt().text

    def compute_digest(self) -> str:
        """Return a digest of everything that determines the answer. Journals use it as the key."""
        is_inferred = self.decoding == "read" and self.field_spec.inferred_choices
        is_ranked = self.decoding == "rank" and self.choices
        suffix = [self.decoding] if is_inferred or is_ranked else []
        return hash_text("\n".join([self.prompt(), *self.choices, *suffix]))

    def count_tokens(self) -> int:
        """Count GPT-2 tokens. Each part is cached, as most of a prompt is shared."""
        return sum(map(_count_tokens, self.build_prompt().render_parts()))

    def drop_demos(self, count: int) -> Query:
        """Drop `count` demonstrations in `TAPP`'s order: the prefix's last first, then shots."""
        shots = len(self.shots) - max(count - len(self.demos), 0)
        demos = max(len(self.demos) - count, 0)
        return replace(self, demos=self.demos[:demos], shots=self.shots[:shots])


@lru_cache(maxsize=256)
def _build_module(query: Query) -> TAPP:
    signature = _get_signature(query.definition, query.choices)
    module = TAPP(
        signature,
        Prefix(demos=query.demos),
        calibrate=query.decoding != "rank",
        read_choices=query.decoding == "read",
        lead_in=query.lead_in,
        template=query.template,
    )
    module.demos = [{"input": text, "answer": answer} for text, answer in query.shots]
    return module


class Protocol:
    """The default protocol, which calls `TAPP` unchanged."""

    def format_query(self, query: Query, condition: Condition) -> Query:
        return query

    def fit_query(self, query: Query) -> Query | None:
        """Shorten `query` to the protocol's length limit. Return None to skip the instance."""
        return query

    def parse_answer(self, answer: str) -> str:
        return answer


class PaperProtocol(Protocol):
    """Reproduces the authors' code, for results that are comparable with the paper's."""

    CONTEXT_WINDOW = 2048
    LEAD_IN = "Now complete the following example -\n"

    def format_query(self, query: Query, condition: Condition) -> Query:
        return replace(
            query,
            definition=_ensure_final_punctuation(query.definition),
            input=_ensure_final_punctuation(query.input),
            lead_in=self.LEAD_IN if condition == Condition() else "",
        )

    def fit_query(self, query: Query) -> Query | None:
        while query.count_tokens() > self.CONTEXT_WINDOW - MAX_ANSWER_TOKENS:
            if not (query.demos or query.shots):
                return None
            query = query.drop_demos(1)
        return query

    def parse_answer(self, answer: str) -> str:
        return answer.partition(BLANK_LINE)[0].partition(".")[0].strip()


def _ensure_final_punctuation(text: str) -> str:
    text = text.strip()
    return text if text.endswith(tuple(string.punctuation)) else text + "."


PROTOCOLS = {"default": Protocol(), "paper": PaperProtocol()}
