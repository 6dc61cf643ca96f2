"""Other inference engines, each with the fastest settings found for it.

On a classification task, `max_tokens` is the length of the longest choice.
"""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import httpx

from evals.benchmark.workloads import MAX_TOKENS, STOPS, WARM_UP, Prompt, Workload

# Prepares a workload, and returns the function to time.
Runner = Callable[[Workload], Callable[[], Sequence[str]]]


@dataclass(frozen=True)
class Setup:
    model: str
    dtype: str
    threads: int
    llama_server: Path | None = None
    llama_gguf: Path | None = None
    openvino_gguf: Path | None = None


@contextmanager
def start_generate_loop(setup: Setup) -> Iterator[Runner]:
    """Call `generate` once per prompt, as the paper's code does."""
    model, tokenizer = _load_model(setup), _load_tokenizer(setup.model)

    def generate(prompt: Prompt) -> str:
        inputs = tokenizer(prompt.text, return_tensors="pt")
        options = {"stop_strings": STOPS, "tokenizer": tokenizer} if not prompt.choices else {}
        output = model.generate(**inputs, max_new_tokens=_get_max_tokens(setup, prompt), **options)
        return str(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], True))

    yield _build_runner(lambda prompts: [*map(generate, prompts)])


@contextmanager
def start_generate_batch(setup: Setup) -> Iterator[Runner]:
    """`generate_batch` has no stop strings, so it stops at a newline, earlier than the others."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    model, tokenizer = _load_model(setup), _load_tokenizer(setup.model)
    eos_ids = [tokenizer.eos_token_id, *tokenizer.encode("\n")]
    batching = ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=256)

    def generate(prompts: list[Prompt]) -> list[str]:
        max_tokens = _get_max_tokens(setup, prompts[0])
        config = GenerationConfig(max_new_tokens=max_tokens, eos_token_id=eos_ids)
        inputs = [tokenizer.encode(prompt.text) for prompt in prompts]
        outputs = model.generate_batch(inputs, config, batching, persistent_manager=True)
        return [tokenizer.decode(output.generated_tokens, True) for output in outputs.values()]

    yield _build_runner(generate)


@contextmanager
def start_lm_eval(setup: Setup) -> Iterator[Runner]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    harness = HFLM(_load_model(setup), tokenizer=_load_tokenizer(setup.model), batch_size=1)

    def generate(prompt: Prompt) -> str:
        if not prompt.choices:
            return ""
        pairs = [(prompt.text, f" {choice}") for choice in prompt.choices]
        requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        scores = [score for score, _ in harness.loglikelihood(requests, disable_tqdm=True)]
        return prompt.choices[scores.index(max(scores))]

    yield _build_runner(lambda prompts: [*map(generate, prompts)])


@contextmanager
def start_openvino(setup: Setup) -> Iterator[Runner]:
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size = True, 2
    scheduler.max_num_batched_tokens = 1024
    precision = {"bfloat16": "bf16", "float32": "f32"}[setup.dtype]
    properties = {
        "INFERENCE_NUM_THREADS": setup.threads,
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,  # its default is 8 bits
    }
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        setup.openvino_gguf, scheduler, "CPU", properties
    )

    def build_config(prompt: Prompt) -> Any:
        options = {} if prompt.choices else {"stop_strings": set(STOPS)}
        max_tokens = _get_max_tokens(setup, prompt)
        return openvino_genai.GenerationConfig(
            max_new_tokens=max_tokens, apply_chat_template=False, **options
        )

    def generate(prompts: list[Prompt]) -> list[str]:
        results = pipeline.generate([p.text for p in prompts], [*map(build_config, prompts)])
        return [result.m_generation_ids[0] for result in results]

    yield _build_runner(generate)


@contextmanager
def start_llama_server(setup: Setup, slots: int, flags: str) -> Iterator[Runner]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = f"--port {port} -t {setup.threads} -np {slots} -c {max(8192, 2048 * slots)} {flags}"
    command = [str(setup.llama_server), "-m", str(setup.llama_gguf), *options.split()]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def generate(prompt: Prompt, slot: int = -1) -> str:
        body = {"prompt": prompt.text, "n_predict": _get_max_tokens(setup, prompt), "id_slot": slot}
        body |= {"temperature": 0, "top_k": 1, "stop": STOPS, "cache_prompt": True}
        return str(client.post("/completion", json=body).raise_for_status().json()["content"])

    def prepare(workload: Workload) -> Callable[[], list[str]]:
        prompts = workload.render_prompts()
        if workload.name == WARM_UP:
            return lambda: [generate(prompts[0], slot) for slot in range(slots)]
        concurrency = 1 if workload.is_sequential else slots
        return lambda: [*ThreadPoolExecutor(concurrency).map(generate, prompts)]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_until_ready(server, client)
            yield prepare
        finally:
            server.terminate()


def _wait_until_ready(server: subprocess.Popen[bytes], client: httpx.Client) -> None:
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.2)
    raise RuntimeError(f"llama-server stopped with exit code {server.returncode}.")


def _build_runner(generate: Callable[[list[Prompt]], list[str]]) -> Runner:
    def prepare(workload: Workload) -> Callable[[], list[str]]:
        prompts = workload.render_prompts()
        batches = [[prompt] for prompt in prompts] if workload.is_sequential else [prompts]
        return lambda: [text for batch in batches for text in generate(batch)]

    return prepare


def _get_max_tokens(setup: Setup, prompt: Prompt) -> int:
    return _count_choice_tokens(setup.model, prompt.choices) if prompt.choices else MAX_TOKENS


@cache
def _count_choice_tokens(model: str, choices: tuple[str, ...]) -> int:
    return max(len(_load_tokenizer(model).encode(f" {choice}")) for choice in choices)


@cache
def _load_tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def _load_model(setup: Setup) -> Any:
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype)
