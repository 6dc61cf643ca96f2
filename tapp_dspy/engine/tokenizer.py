"""Tokenization that encodes the shared prefix of prompts only once."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from tokenizers import Encoding, Tokenizer

TokenIds = tuple[int, ...]
# The shared start of a prompt, such as the demonstrations and then the task definition.
PrefixSegments = tuple[TokenIds, ...]

# The last tokens of a prefix are encoded again with the text after it, since they may merge.
_OVERLAP = 16


class PrefixTokenizer:
    """Produces exactly the tokens of the whole text, split at the ends of its prefix segments."""

    def __init__(self, tokenizer: Tokenizer, *, templated: bool) -> None:
        """Special tokens are parsed only in `templated` text. Otherwise they are plain text."""
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = not templated
        self._bos_ids: TokenIds = () if templated else _get_bos_ids(self._tokenizer)
        self._encode_prefix = lru_cache(maxsize=256)(self._encode_with_offsets)

    def split(self, text: str, segment_ends: Sequence[int] = ()) -> tuple[PrefixSegments, TokenIds]:
        """Return the non-empty segments at the character offsets `segment_ends`, and the rest."""
        has_soft_prompt = len(self._bos_ids) > 1
        ends = [end for end in (0, *segment_ends) if end or has_soft_prompt]
        ids = self.encode(text, max(ends, default=0))
        lengths = (_count_common_tokens(self._encode_prefix(text[:end])[0], ids) for end in ends)
        bounds = sorted({0, *(min(length, len(ids) - 1) for length in lengths)})
        return tuple(ids[start:end] for start, end in pairwise(bounds)), ids[bounds[-1] :]

    def encode(self, text: str, prefix_length: int = 0) -> TokenIds:
        """Encode `text`, reusing the cached tokens of its first `prefix_length` characters."""
        prefix_ids, starts = self._encode_prefix(text[:prefix_length])
        if len(starts) == _OVERLAP:
            rest = self._encode(text[starts[0] :])
            # The first tokens can differ, as encoding starts mid-text. Later ones must match.
            window = slice(_OVERLAP // 4, _OVERLAP // 2)
            anchor = [*zip(prefix_ids[-_OVERLAP:][window], starts[window], strict=True)]
            overlap = [
                (token, starts[0] + start)
                for token, (start, _) in zip(rest.ids[:_OVERLAP], rest.offsets, strict=False)
            ]
            for index in range(len(overlap)):
                if overlap[index : index + len(anchor)] == anchor:
                    return prefix_ids[: window.start - _OVERLAP] + tuple(rest.ids[index:])
        return self._bos_ids + tuple(self._encode(text).ids)

    def encode_continuations(self, text: str, suffixes: Sequence[str]) -> tuple[TokenIds, ...]:
        """Return the tokens of each of `suffixes` when it follows `text`."""
        last_line = text[text.rfind("\n", 0, -1) + 1 :]
        return _encode_after(self._tokenizer, last_line, tuple(suffixes))

    def get_offsets(self, text: str) -> list[tuple[int, int]]:
        """Return the character span of each token of `text`."""
        return [(0, 0)] * len(self._bos_ids) + self._encode(text).offsets

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(token_ids))

    def _encode(self, text: str) -> Encoding:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _encode_with_offsets(self, text: str) -> tuple[TokenIds, list[int]]:
        encoding = self._encode(text)
        starts = [start for start, _ in encoding.offsets[-_OVERLAP:]]
        return self._bos_ids + tuple(encoding.ids), starts


@lru_cache(maxsize=256)
def _encode_after(tokenizer: Tokenizer, line: str, texts: tuple[str, ...]) -> tuple[TokenIds, ...]:
    def encode(text: str) -> TokenIds:
        return tuple(tokenizer.encode(text, add_special_tokens=False).ids)

    context = encode(line)
    joined = [encode(line + text) for text in texts]
    return tuple(
        ids[len(context) :] if ids[: len(context)] == context else encode(text)
        for text, ids in zip(texts, joined, strict=True)
    )


def _get_bos_ids(tokenizer: Tokenizer) -> TokenIds:
    """Return the special tokens that `tokenizer` prepends to every text."""
    encoding = tokenizer.encode("a")
    return tuple(encoding.ids[: encoding.special_tokens_mask.index(0)])


def _count_common_tokens(prefix_ids: TokenIds, token_ids: TokenIds) -> int:
    length = len(prefix_ids)
    while token_ids[:length] != prefix_ids[:length]:
        length -= 1
    return length
