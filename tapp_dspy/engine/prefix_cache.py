"""An LRU cache of the keys and values of prefix segments, limited to a number of tokens."""

from collections import OrderedDict
from collections.abc import Iterable

from torch import Tensor

from tapp_dspy.engine import disk_cache
from tapp_dspy.engine.kernels import PrefixKV, create_prefix_kv
from tapp_dspy.engine.model_runner import ModelRunner
from tapp_dspy.engine.sequence import Sequence
from tapp_dspy.engine.tokenizer import PrefixSegments

_PREFILL_CHUNK_SIZE = 512


class PrefixCache:
    def __init__(self, runner: ModelRunner, model_identity: str, max_num_tokens: int) -> None:
        self._runner = runner
        self._model_identity = model_identity
        self._max_num_tokens = max_num_tokens
        # A key is all segments up to and including the cached one. Least recently used first.
        self._entries: OrderedDict[PrefixSegments, PrefixKV] = OrderedDict()

    def can_fit(self, prefixes: Iterable[PrefixSegments]) -> bool:
        """Return whether all of `prefixes` fit in the cache at once."""
        return _count_tokens(set(_list_keys(*prefixes))) <= self._max_num_tokens

    def get_kv(self, sequence: Sequence, pinned: Iterable[PrefixSegments]) -> tuple[PrefixKV, ...]:
        """Return the segments of `sequence.prefix`, computing any misses. `pinned` stay cached."""
        segments: tuple[PrefixKV, ...] = ()
        for key in _list_keys(sequence.prefix):
            if key in self._entries:
                sequence.num_cached_tokens += len(key[-1])
                self._entries.move_to_end(key)
            else:
                # The next process most likely starts with the same prefix as this one.
                use_disk = not self._entries and len(sequence.prefix) > 1
                kv = self._load_or_compute(sequence) if use_disk else self._compute(key, segments)
                self._entries[key] = create_prefix_kv(kv)
                self._evict(set(_list_keys(*pinned)))
            segments += (self._entries[key],)
        return segments

    def _load_or_compute(self, sequence: Sequence) -> Tensor:
        path = disk_cache.get_cache_path(self._model_identity, sequence.prefix[0])
        if (kv := disk_cache.read_kv(path)) is None:
            disk_cache.write_kv(path, kv := self._compute(sequence.prefix[:1], ()))
        else:
            sequence.num_cached_tokens += len(sequence.prefix[0])
        return kv.to(self._runner.kv_cache.device)

    def _compute(self, key: PrefixSegments, parents: tuple[PrefixKV, ...]) -> Tensor:
        sequence = Sequence(key[:-1], key[-1])
        running = self._runner.allocate(sequence, parents)
        try:
            while sequence.num_computed_tokens < len(key[-1]):
                end = min(sequence.num_computed_tokens + _PREFILL_CHUNK_SIZE, len(key[-1]))
                self._runner.execute_model([(running, end)])
                sequence.num_computed_tokens = end
            return self._runner.kv_cache[:, running.slots]
        finally:
            self._runner.free(running)

    def _evict(self, pinned: set[PrefixSegments]) -> None:
        for key in [key for key in self._entries if key not in pinned]:
            if _count_tokens(self._entries) <= self._max_num_tokens:
                return
            del self._entries[key]


def _list_keys(*prefixes: PrefixSegments) -> list[PrefixSegments]:
    return [prefix[: index + 1] for prefix in prefixes for index in range(len(prefix))]


def _count_tokens(keys: Iterable[PrefixSegments]) -> int:
    return sum(len(key[-1]) for key in keys)
