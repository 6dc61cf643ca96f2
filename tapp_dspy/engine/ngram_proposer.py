"""Draft tokens for speculative decoding, from n-gram matches in the prompt (prompt lookup)."""

from collections.abc import Sequence
from functools import lru_cache

from tapp_dspy.engine.tokenizer import PrefixSegments, TokenIds

# After a match of this length, drafts are accepted often enough to pay off in a full batch.
_MAX_NGRAM = 3
_MIN_DRAFT_TOKENS = 6
_MAX_DRAFT_TOKENS = 8


def propose_draft_tokens(
    prefix_text: str, token_ids: Sequence[int], suffix: TokenIds, budget: int
) -> list[int]:
    """Return the rest of `suffix` if it has started, or the continuation of the longest match.

    `prefix_text` is from `encode_prefix`. `budget` draft tokens would add almost no time.
    """
    for length in range(len(suffix) - 1, 0, -1):
        if tuple(token_ids[-length:]) == suffix[:length]:
            return list(suffix[length:-1])
    context = prefix_text + _encode_tokens(token_ids)
    for length in range(_MAX_NGRAM, 1 if budget else _MAX_NGRAM - 1, -1):
        if (start := context.rfind(context[-length:], 0, -1)) >= 0:
            if length == _MAX_NGRAM:
                budget = min(max(budget, _MIN_DRAFT_TOKENS), _MAX_DRAFT_TOKENS)
            return [*map(ord, context[start + length :][: min(budget, 3 * length - 1)])]
    return list(suffix[:-1][:budget])


def _encode_tokens(token_ids: Sequence[int]) -> str:
    """Return one character per token, so that `str.rfind` can do the search."""
    return "".join(map(chr, token_ids))


@lru_cache(maxsize=64)
def encode_prefix(prefix: PrefixSegments) -> str:
    return "".join(map(_encode_tokens, prefix))
