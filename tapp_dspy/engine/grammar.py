"""Constrained decoding with llguidance, which is imported on first use."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tapp_dspy.engine.model_loader import LoadedModel
from tapp_dspy.errors import TappError, require_extra


class GrammarMatcher:
    """The parser state of one sequence. It never consumes an end token."""

    def __init__(self, matcher: Any, tokenizer: Any) -> None:
        self._matcher, self._tokenizer = matcher, tokenizer

    @property
    def can_end(self) -> bool:
        return bool(self._matcher.is_accepting())

    @property
    def must_end(self) -> bool:
        return bool(self._matcher.is_stopped())

    def count_valid_tokens(self, token_ids: list[int]) -> int:
        """Return how many of the leading `token_ids` the grammar accepts next."""
        return int(self._matcher.validate_tokens(token_ids))

    def compute_mask(self, vocab_size: int) -> NDArray[np.bool_]:
        """Return whether each token is allowed next."""
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_on_error()
        return np.unpackbits(bitmask, count=vocab_size, bitorder="little").view(np.bool_)

    def consume_tokens(self, token_ids: list[int]) -> list[int]:
        """Consume `token_ids` and then the tokens that the grammar forces. Return both."""
        self._matcher.consume_tokens(token_ids)
        forced = [] if self.must_end else self._matcher.compute_ff_tokens()
        if forced:
            self._matcher.consume_tokens(forced)
        self._raise_on_error()
        return token_ids + forced

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text that the grammar matched. The tokenizer might strip its first space."""
        return str(self._tokenizer.decode_str(token_ids))

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise TappError(
                "The output cannot continue under the grammar: the tokenizer lacks a required "
                f"character, or the grammar is too complex ({cause})."
            )


class GrammarCompiler:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._compile = lru_cache(maxsize=128)(self._compile_grammar)

    def create_matcher(self, grammar: str) -> GrammarMatcher:
        """Return a matcher at the start of `grammar`. Raises TappError if `grammar` is invalid."""
        return GrammarMatcher(self._compile(grammar).deep_copy(), self._tokenizer)

    def _compile_grammar(self, grammar: str) -> Any:
        with require_extra("local", "Constrained decoding"):
            from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise TappError(f"The grammar is invalid: {matcher.get_error().splitlines()[0]}")
        return matcher

    @cached_property
    def _tokenizer(self) -> Any:
        from llguidance import LLTokenizer, TokenizerWrapper

        tokenizer = Tokenizer.from_str(self._loaded.tokenizer.backend_tokenizer.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # The embedding matrix can be padded beyond the tokenizer's vocabulary.
        size = max(self._loaded.text_config.vocab_size, tokenizer.get_vocab_size())
        try:
            return LLTokenizer(tokenizer.to_str(), size, sorted(self._loaded.eos_token_ids) or None)
        except ValueError:  # llguidance reads only byte-level and byte-fallback tokenizers
            return LLTokenizer(TokenizerWrapper(_TextVocabulary(tokenizer, size)))


class _TextVocabulary:
    """The interface of `TokenizerWrapper`, for a tokenizer whose tokens are whole characters."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        # Decode each token after another, since a decoder can strip the space that starts a text.
        anchor = tokenizer.encode("a", add_special_tokens=False).ids
        texts = tokenizer.decode_batch([[*anchor, token] for token in range(size)])
        start = len(tokenizer.decode(anchor))
        self.tokens = [*(text[start:].encode() for text in texts), b"<end>"]
        self.eos_token_id = size  # a placeholder: the sequence handles the model's end tokens
        self.special_token_ids = [size]
        self._token_ids = {text: token for token, text in enumerate(self.tokens[:size])}
        self._max_length = max(map(len, self.tokens))

    def __call__(self, text: bytes) -> list[int]:
        """Encode `text` by longest match, up to the first character that has no token.

        The tokenizer itself would normalize `text`, and prepend a space.
        """
        token_ids, length = [], self._max_length
        while text and length:
            if text[:length] in self._token_ids:
                token_ids.append(self._token_ids[text[:length]])
                text, length = text[length:], self._max_length
            else:
                length -= 1
        return token_ids
