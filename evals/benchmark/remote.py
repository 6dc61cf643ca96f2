"""Rows/s against a loopback server with 100 ms of latency, at a concurrency of 64.

python -m evals.benchmark.remote [ROWS]

The server measures from its first request to its last response, which excludes client startup.
Exits 1 unless each way of running TAPP reaches 2x stock DSPy and 70% of a bare HTTP client.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from urllib.request import ProxyHandler, build_opener

import aiohttp
import dspy
from aiohttp import web

from tapp_dspy import TAPP, load_lm
from tapp_dspy.adapters.field_specs import build_text_signature

LATENCY = 0.1
CONCURRENCY = 64
INSTRUCTION = "Name the topic of the text."
SIGNATURE = build_text_signature(INSTRUCTION)
MODEL = "text-completion-openai/model"
BARE, STOCK = "bare aiohttp client", "stock dspy.Predict, batch"


def run_server(listener: socket.socket) -> None:
    times: list[float] = []
    message = {"role": "assistant", "content": "<answer>news</answer>"}
    choice = {"index": 0, "text": " news", "message": message, "finish_reason": "stop"}
    usage = {"prompt_tokens": 650, "completion_tokens": 2, "total_tokens": 652}

    async def complete(request: web.Request) -> web.Response:
        times.append(perf_counter())
        await request.read()
        await asyncio.sleep(LATENCY)
        times.append(perf_counter())
        return web.json_response({"id": "1", "model": "model", "choices": [choice], "usage": usage})

    async def report_stats(_: web.Request) -> web.Response:
        calls, seconds = len(times) // 2, times[-1] - times[0]
        times.clear()
        return web.json_response([calls, seconds])

    app = web.Application()
    app.add_routes([web.post("/v1/{path:.*}", complete), web.get("/stats", report_stats)])
    web.run_app(app, sock=listener, print=None)


@contextmanager
def start_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = get_context("spawn").Process(target=run_server, args=(listener,), daemon=True)
        process.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            asyncio.run(_post_all(url, ["Wait until the server is up."]))
            _fetch_stats(url)
            yield url
        finally:
            process.terminate()


def run_bare(url: str, texts: list[str]) -> None:
    asyncio.run(_post_all(url, texts))


def run_stock(url: str, texts: list[str]) -> None:
    lm = dspy.LM("openai/model", api_base=url, api_key="none", model_type="chat", cache=False)
    _call_batch(dspy.Predict(SIGNATURE), lm, texts)


def run_batch(url: str, texts: list[str]) -> None:
    _call_batch(TAPP(SIGNATURE), load_lm(MODEL, api_base=url, cache=False), texts)


def run_async(url: str, texts: list[str]) -> None:
    module, lm = TAPP(SIGNATURE), load_lm(MODEL, api_base=url, cache=False)
    asyncio.run(_map_concurrently(lambda text: module.acall(input=text, lm=lm), texts))


def run_cli(url: str, texts: list[str]) -> None:
    with TemporaryDirectory() as directory:
        config = f'[models.m]\nmodel = "{MODEL}"\napi_base = "{url}"\n'
        Path(directory, "tapp.toml").write_text(config)
        Path(directory, "in.csv").write_text("\n".join(["text", *texts]))
        command = ["run", "in.csv", "--column", "text", "--model", "m", "--output", "out.csv"]
        command = [sys.executable, "-m", "tapp_dspy", *command, "--instruction", INSTRUCTION]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)


def measure_rates(row_count: int) -> dict[str, float]:
    """Return the rows/s of each client."""
    clients = {BARE: run_bare, STOCK: run_stock, "TAPP, batch": run_batch, "TAPP, async": run_async}
    rates = {}
    with start_server() as url:
        for name, client in {**clients, "tapp run": run_cli}.items():
            count = row_count // 8 if name == STOCK else row_count  # its concurrency is 8
            client(url, [f"Text number {index}." for index in range(count)])
            calls, seconds = _fetch_stats(url)
            if calls != count:
                raise RuntimeError(f"{name} made {calls} calls for {count} rows.")
            rates[name] = count / seconds
    return rates


def main(row_count: str = "1920") -> None:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # stock DSPy would fetch a price list
    rates = measure_rates(int(row_count))
    print("| Client | Rows/s | Against stock | Against bare |\n|---|---|---|---|")
    for name, rate in rates.items():
        print(f"| {name} | {rate:.0f} | {rate / rates[STOCK]:.1f}x | {rate / rates[BARE]:.0%} |")
    slowest = min(rate for name, rate in rates.items() if name not in (BARE, STOCK))
    sys.exit(slowest < max(2 * rates[STOCK], 0.7 * rates[BARE]))


async def _post_all(url: str, texts: list[str]) -> None:
    async def post(session: aiohttp.ClientSession, text: str) -> None:
        async with session.post(f"{url}/completions", json={"prompt": prefix + text}) as response:
            await response.json()

    prefix = TAPP(SIGNATURE).render(input="")
    async with aiohttp.ClientSession() as session:
        await _map_concurrently(partial(post, session), texts)


async def _map_concurrently(call: Callable[[str], Awaitable[object]], texts: list[str]) -> None:
    async def run_worker() -> None:
        for text in remaining:
            await call(text)

    remaining = iter(texts)
    await asyncio.gather(*(run_worker() for _ in range(CONCURRENCY)))


def _call_batch(module: dspy.Module, lm: dspy.LM, texts: list[str]) -> None:
    examples = [dspy.Example(input=text).with_inputs("input") for text in texts]
    with dspy.context(lm=lm):
        module.batch(examples, max_errors=1, disable_progress_bar=True)


def _fetch_stats(url: str) -> tuple[int, float]:
    with build_opener(ProxyHandler({})).open(url.removesuffix("v1") + "stats") as response:
        calls, seconds = json.load(response)
    return calls, seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
