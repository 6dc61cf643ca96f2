"""The engine loop: accepts sequences from any thread and runs them on the engine thread."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from tapp_dspy.engine.config import EngineConfig
from tapp_dspy.engine.fallback_runner import TransformersRunner
from tapp_dspy.engine.generation import GenerationSequence
from tapp_dspy.engine.grammar import GrammarCompiler
from tapp_dspy.engine.linear import pack_linear_layers
from tapp_dspy.engine.memory import raise_mmap_threshold
from tapp_dspy.engine.model_loader import LoadedModel
from tapp_dspy.engine.model_runner import get_max_batched_length
from tapp_dspy.engine.scheduler import Scheduler
from tapp_dspy.engine.sequence import RequestOutput, Sequence
from tapp_dspy.engine.threads import require_original_process, run_on_engine_thread

_BATCH_WAIT_SECONDS = 0.003
# Packing the weights takes seconds and a second copy of them: too much for a single request.
_SEQUENCE_STEPS_BEFORE_PACKING = 24


class Engine:
    def __init__(self, loaded: LoadedModel, config: EngineConfig) -> None:
        raise_mmap_threshold()
        self.fallback_runner = TransformersRunner(loaded)
        self._grammar_compiler = GrammarCompiler(loaded)
        self._max_batched_length = get_max_batched_length(loaded, supports_sliding_window=True)
        self._num_slots = config.token_budget
        self._scheduler = Scheduler(loaded, self._num_slots) if self._max_batched_length else None
        self._waiting: deque[Sequence] = deque()
        self._fallback: tuple[Sequence, Iterator[None]] | None = None
        self._condition = threading.Condition()
        self._is_running = False
        self._unpacked_model = loaded.model
        self._num_sequence_steps = 0
        if config.dtype == "int8":  # quantization changes the outputs, so it cannot be deferred
            run_on_engine_thread(lambda: self._pack_weights(int8=True)).result()

    def add_request(self, sequence: Sequence) -> Future[RequestOutput]:
        """Queue `sequence`. Cancelling the returned future aborts it.

        Raises TappError if its grammar is invalid.
        """
        require_original_process()
        if isinstance(sequence, GenerationSequence) and sequence.params.grammar is not None:
            sequence.start_grammar(self._grammar_compiler.create_matcher(sequence.params.grammar))
        with self._condition:
            self._waiting.append(sequence)
            self._condition.notify()
            if not self._is_running:
                run_on_engine_thread(self._step)
                self._is_running = True
        return sequence.future

    def _step(self) -> None:
        try:
            self._num_sequence_steps += len(self._list_unfinished())
            if self._unpacked_model and self._num_sequence_steps > _SEQUENCE_STEPS_BEFORE_PACKING:
                self._pack_weights(int8=False)
            self._admit_waiting()
            if self._scheduler:
                self._wait_for_requests(self._scheduler.step())
            self._step_fallback()
            with self._condition:
                self._is_running = bool(self._list_unfinished())
                if self._is_running:
                    # Raises during interpreter shutdown, so no sequence outlives a Ctrl-C.
                    run_on_engine_thread(self._step)
        except Exception as error:  # every future must be resolved
            with self._condition:
                self._is_running = False
                for sequence in self._list_unfinished():
                    sequence.set_exception(error)

    def _pack_weights(self, *, int8: bool) -> None:
        model, self._unpacked_model = self._unpacked_model, None
        pack_linear_layers(model, int8=int8)

    def _wait_for_requests(self, count: int) -> None:
        """Wait briefly for `count` requests, so that callers just answered are batched again."""
        with self._condition:
            while len(self._waiting) < count and self._condition.wait(_BATCH_WAIT_SECONDS):
                pass

    def _admit_waiting(self) -> None:
        while self._waiting:
            sequence = self._waiting[0]
            with sequence.capture_exception():
                if not sequence.future.done() and not self._try_start(sequence):
                    return
            self._waiting.popleft()

    def _try_start(self, sequence: Sequence) -> bool:
        is_exact = sequence.max_context_length <= self._max_batched_length
        if self._scheduler and is_exact and sequence.max_num_slots <= self._num_slots:
            return self._scheduler.add_request(sequence)
        if self._fallback:
            return False
        self._fallback = sequence, self.fallback_runner.run_sequence(sequence)
        return True

    def _step_fallback(self) -> None:
        if self._fallback:
            sequence, steps = self._fallback
            with sequence.capture_exception():
                next(steps, None)
            if sequence.future.done():
                self._fallback = None

    def _list_unfinished(self) -> list[Sequence]:
        running = self._scheduler.sequences if self._scheduler else []
        return [*self._waiting, *running, *(self._fallback[:1] if self._fallback else ())]
