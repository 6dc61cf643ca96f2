"""Continuous batching with chunked prefill: sequences join and leave between forward passes."""

from tapp_dspy.engine.generation import GenerationSequence
from tapp_dspy.engine.model_loader import LoadedModel
from tapp_dspy.engine.model_runner import ModelRunner, RunningSequence, SchedulerOutput
from tapp_dspy.engine.prefix_cache import PrefixCache
from tapp_dspy.engine.sequence import Sequence
from tapp_dspy.engine.threads import get_num_workers, run_on_workers

# Enough for matrix products to run at full speed. More would only delay Ctrl-C.
MAX_NUM_BATCHED_TOKENS = 1024
# Attention within a chunk also computes its masked half, so long prompts are split.
CHUNKED_PREFILL_SIZE = 256
# A forward pass with fewer tokens is memory-bound, so draft tokens are almost free.
_MEMORY_BOUND_TOKENS = 24
# Each worker thread reads all weights, so smaller shards are memory-bound.
_MIN_TOKENS_PER_WORKER = 32


class Scheduler:
    def __init__(self, loaded: LoadedModel, num_slots: int) -> None:
        self._runner = ModelRunner(loaded, num_slots)
        self._prefix_cache = PrefixCache(self._runner, loaded.identity, num_slots // 2)
        self._running: list[RunningSequence] = []

    @property
    def sequences(self) -> list[Sequence]:
        return [running.sequence for running in self._running]

    def add_request(self, sequence: Sequence) -> bool:
        """Start `sequence`. Return False if the batch, KV cache or prefix cache is full."""
        prefixes = {sequence.prefix, *(other.prefix for other in self.sequences)}
        is_new_prefix = all(other.prefix != sequence.prefix for other in self.sequences)
        if self._running and (
            sum(map(_get_chunk_size, self.sequences)) >= MAX_NUM_BATCHED_TOKENS
            or sequence.max_num_slots > self._runner.num_free_slots
            or (is_new_prefix and not self._prefix_cache.can_fit(prefixes))
        ):
            return False
        prefix_kv = self._prefix_cache.get_kv(sequence, prefixes)
        self._running.append(self._runner.allocate(sequence, prefix_kv))
        return True

    def step(self) -> int:
        """Run one forward pass, and return the number of sequences that finished."""
        self._free_finished()
        scheduled = self._schedule()
        if shards := _shard_evenly(scheduled, get_num_workers(self._runner.kv_cache.device)):
            run_on_workers(self._execute, shards)
        elif scheduled:
            self._execute(scheduled)
        return self._free_finished()

    def _schedule(self) -> SchedulerOutput:
        draft_budget = max(_MEMORY_BOUND_TOKENS // max(len(self._running), 1) - 1, 0)
        scheduled, token_budget = [], MAX_NUM_BATCHED_TOKENS
        for running in self._running:
            sequence = running.sequence
            if isinstance(sequence, GenerationSequence):
                sequence.append_draft_tokens(draft_budget)
            if token_budget > 0:
                num_tokens = _get_chunk_size(sequence)
                scheduled.append((running, sequence.num_computed_tokens + num_tokens))
                token_budget -= num_tokens
        return scheduled

    def _execute(self, scheduled: SchedulerOutput) -> None:
        scheduled = sorted(scheduled, key=lambda item: [*map(id, item[0].prefix_kv)])
        try:
            outputs = self._runner.execute_model(scheduled).get_outputs()
        except Exception as error:
            if len(scheduled) == 1:
                scheduled[0][0].sequence.set_exception(error)
            else:  # retry separately, so that only the faulty sequence fails
                for item in scheduled:
                    self._execute([item])
            return
        for (running, end), output in zip(scheduled, outputs, strict=True):
            with running.sequence.capture_exception():
                running.sequence.update_from_output(end, output)

    def _free_finished(self) -> int:
        finished = [running for running in self._running if running.sequence.future.done()]
        for running in finished:
            self._running.remove(running)
            self._runner.free(running)
        return len(finished)


def _get_chunk_size(sequence: Sequence) -> int:
    return min(len(sequence.token_ids) - sequence.num_computed_tokens, CHUNKED_PREFILL_SIZE)


def _shard_evenly(scheduled: SchedulerOutput, num_workers: int) -> list[SchedulerOutput]:
    """Split `scheduled` among the workers. Return [] if the shards would be small or uneven."""
    shards: list[SchedulerOutput] = [[] for _ in range(num_workers)]
    loads = [0] * num_workers
    for item in sorted(scheduled, key=lambda item: -_get_chunk_size(item[0].sequence)):
        index = loads.index(min(loads))
        shards[index].append(item)
        loads[index] += _get_chunk_size(item[0].sequence)
    is_balanced = min(loads) >= max(_MIN_TOKENS_PER_WORKER, 0.6 * max(loads))
    return shards if num_workers > 1 and is_balanced else []
