"""Tests on real servers. `source .ci/servers` installs llama.cpp and Ollama."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Annotated, Literal
from urllib.request import ProxyHandler, build_opener

import dspy
import pytest
from pydantic import Field, TypeAdapter

from programs.triage import TICKETS, Triage, main
from tapp_dspy import TAPP, load_lm
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.backends.base import get_scores, has_exact_scores
from tapp_dspy.backends.remote.errors import CompletionError
from tests.backends.client import MESSAGES, connect, send_request
from tests.backends.fakes import find_free_port
from tests.support import SMALL_MODEL, shared, unavailable

WEIGHTS = SMALL_MODEL.removeprefix("local/")
INSTRUCT_MODEL = f"{SMALL_MODEL}-Instruct"
CITIES = TypeAdapter(Annotated[list[Literal["Paris", "Rome"]], Field(min_length=1, max_length=2)])
SYSTEM_MESSAGE = {"role": "system", "content": "Name the capital."}
# Chat templates that open a reasoning block, and suffixes that close it on request.
JINJA_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}{% if m.reasoning_content %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"
)
JINJA_SWITCH = "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
GO_TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ if .Thinking }}<think>{{ .Thinking }}</think>"
    "{{ end }}{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n<think>"
)
GO_SWITCH = "{{ if and .IsThinkSet (not .Think) }}\n\n</think>\n\n{{ end }}"
CAPITAL = dspy.Signature("country -> capital", "Name the capital of the country.")


def find_executable(name):
    return shutil.which(name) or unavailable(f"needs {name}: source .ci/servers")


@contextmanager
def run_server(command, port, health_path="/health", **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command)], env=environment, **streams) as process:
        process.url = f"http://127.0.0.1:{port}/v1"
        try:
            wait_until_ready(process, f"http://127.0.0.1:{port}{health_path}")
            yield process
        finally:
            process.terminate()


def wait_until_ready(process, url):
    deadline = time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5):
            return
        time.sleep(0.1)
    pytest.fail(f"{process.args[0]} did not start")


def run_llama_server(gguf, *options, port=None):
    port = port or find_free_port()
    options = ["--host", "127.0.0.1", "--port", port, "-t", 1, "-np", 1, "-c", 2048, *options]
    return run_server([find_executable("llama-server"), "-m", gguf, *options], port)


def convert_to_gguf(request, weights):
    path = request.config.cache.mkdir("gguf") / f"{weights.split('/')[1]}.gguf"
    if not path.exists():
        temporary_path = path.with_suffix(".part")
        tool = shared("tools/smollm2_to_gguf.py")
        subprocess.run([sys.executable, tool, weights, temporary_path], check=True)
        temporary_path.rename(path)
    return path


@pytest.fixture(scope="module")
def gguf(request):
    return convert_to_gguf(request, WEIGHTS)


@pytest.fixture(scope="module")
def llama(gguf):
    with run_llama_server(gguf) as server:
        yield server


@pytest.fixture(scope="module")
def instruct_gguf(request):
    return convert_to_gguf(request, f"{WEIGHTS}-Instruct")


@pytest.fixture(scope="module")
def instruct_llama(instruct_gguf):
    with run_llama_server(instruct_gguf) as server:
        yield server


@pytest.fixture(scope="module")
def capitals():
    lm = load_lm(SMALL_MODEL, dtype="float32", cache=False)
    return {country: predict_capital(lm, country) for country in ("France", "Japan")}


def predict_capital(lm, country):
    return TAPP(CAPITAL, max_tokens=4)(country=country, lm=lm).capital


def check_program(capsys, name):
    main(name)
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert [len(row) for row in rows] == [2] * len(TICKETS)
    assert rows[0][0] == "billing"


def load_from_config(project, model, url):
    config = f'model = "{model}"\napi_base = "{url}"'
    (project / "tapp.toml").write_text(f"[models.server]\n{config}")
    return load_lm("server", cache=False)


def test_in_process_model(capsys):
    check_program(capsys, SMALL_MODEL)


def test_llama_server(llama, project, capsys, capitals):
    lm = load_from_config(project, "openai/smol", llama.url)
    check_program(capsys, "server")
    assert {country: predict_capital(lm, country) for country in capitals} == capitals
    usage = TAPP(CAPITAL, max_tokens=1)(country="Peru", lm=lm).get_details().usage
    assert usage.cache_read_tokens > 0.95 * usage.input_tokens


def test_llama_server_scores_match_engine(llama):
    labels = ["cat", "dog", "guinea pig", "axolotl", "dog and cat"]
    module = TAPP(build_text_signature("Which animal is it?", labels))
    lms = load_lm(SMALL_MODEL, dtype="float32"), load_lm("hosted_vllm/smol", api_base=llama.url)
    local, remote = (module(input="It barks.", lm=lm).get_details().probabilities for lm in lms)
    assert remote == pytest.approx(local, abs=0.02)


def test_llama_server_rejects_long_prompt(llama):
    lm = load_lm("hosted_vllm/smol", api_base=llama.url)
    with pytest.raises(dspy.ContextWindowExceededError, match="window is 2,048"):
        predict_capital(lm, "word " * 3000)


def test_chat_model_works_with_stock_lm_and_load_lm(instruct_llama, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    stock = dspy.LM("openai/smol", model_type="chat", api_base=instruct_llama.url, api_key="none")
    for lm in (stock, connect(instruct_llama)):
        with dspy.context(lm=lm):
            result = Triage()(ticket=TICKETS[0])
        assert result.team == "billing"
        assert result.subject


def test_killing_one_of_two_servers_loses_no_row(llama, gguf):
    module = TAPP(CAPITAL, prefix=None, max_tokens=2)

    async def run(lm, server_to_kill):
        rows = [asyncio.create_task(module.acall(country=f"No. {n}", lm=lm)) for n in range(24)]
        await asyncio.wait(rows, return_when=asyncio.FIRST_COMPLETED)
        server_to_kill.kill()
        assert sum(row.done() for row in rows) < len(rows) / 2
        return await asyncio.gather(*rows)

    with run_llama_server(gguf) as second:
        deployments = [{"api_base": llama.url}, {"api_base": second.url}]
        lm = load_lm("hosted_vllm/smol", deployments=deployments, concurrency=2, cache=False)
        results = asyncio.run(run(lm, second))
    assert len(results) == 24
    assert len({result.get_details().model for result in results}) == 1


def test_llama_server_chat_scores_match_engine(instruct_llama):
    local = load_lm(INSTRUCT_MODEL, dtype="float32", mode="chat", cache=False)
    remote = connect(instruct_llama, "hosted_vllm/smol")
    for choices in ([" Paris", " Rome", " Ouagadougou", " New York"], [" New\n", " New York\n"]):
        expected, scores = (get_scores(send_request(lm, choices=choices)) for lm in (local, remote))
        assert scores == pytest.approx(expected, abs=0.1)


def test_llama_server_constrains_to_a_schema(llama, instruct_llama):
    for server in (llama, instruct_llama):
        text = send_request(connect(server), json_schema=CITIES.json_schema()).text
        assert CITIES.validate_json(text)


def test_llama_server_disables_reasoning(instruct_gguf, tmp_path):
    (tmp_path / "template").write_text(JINJA_TEMPLATE + JINJA_SWITCH)
    with run_llama_server(instruct_gguf, "--chat-template-file", tmp_path / "template") as server:
        lm = connect(server)
        assert send_request(lm, max_tokens=4).text.strip()
        assert has_exact_scores(send_request(lm, choices=[" Paris", " Rome"]))


def test_llama_server_answers_after_reasoning_that_cannot_be_disabled(instruct_gguf, tmp_path):
    (tmp_path / "template").write_text(JINJA_TEMPLATE)
    # The model was not trained to close the block, so the budget closes it.
    options = ["--chat-template-file", tmp_path / "template", "--reasoning-budget", 4]
    with run_llama_server(instruct_gguf, *options) as server:
        response = send_request(connect(server), choices=[" Paris", " Rome"])
    assert (response.text in ("Paris", "Rome"), get_scores(response)) == (True, None)


def test_restart_with_other_weights_is_an_error(gguf, instruct_gguf):
    port = find_free_port()
    with run_llama_server(gguf, port=port) as server:
        lm = connect(server)
    with run_llama_server(instruct_gguf, port=port), pytest.raises(dspy.LMError, match="changed"):
        send_request(lm, max_tokens=1)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A server whose `create_model(name, gguf, template)` adds a model."""
    port, home = find_free_port(), tmp_path_factory.mktemp("ollama")
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
    environment |= {"OLLAMA_MODELS": str(home / "models"), "OLLAMA_MAX_LOADED_MODELS": "1"}

    def create_model(name, gguf, template=None):
        lines = [
            f"FROM {gguf}",
            "PARAMETER num_thread 1",
            template and f'TEMPLATE """{template}"""',
        ]
        (home / "Modelfile").write_text("\n".join(filter(None, lines)))
        command = [find_executable("ollama"), "create", name]
        subprocess.run(
            command, cwd=home, env=os.environ | environment, check=True, capture_output=True
        )

    with run_server([find_executable("ollama"), "serve"], port, "/", **environment) as server:
        server.create_model, server.root_url = create_model, server.url.removesuffix("/v1")
        yield server
    shutil.rmtree(home)


def test_ollama(ollama, gguf, project, capsys, capitals):
    ollama.create_model("smol", gguf)
    lm = load_from_config(project, "ollama/smol", ollama.url)
    check_program(capsys, "server")
    assert {country: predict_capital(lm, country) for country in capitals} == capitals
    assert CITIES.validate_json(send_request(lm, json_schema=CITIES.json_schema()).text)
    with pytest.raises(dspy.ContextWindowExceededError):
        predict_capital(lm, "word " * 9000)


@pytest.mark.parametrize("mode", ["completion", "chat"])
def test_ollama_scores_match_engine(ollama, gguf, instruct_gguf, mode):
    is_chat = mode == "chat"
    # Ollama replaces the GGUF's template with its own, which has no default system message.
    ollama.create_model(mode, instruct_gguf if is_chat else gguf)
    hints = {"choices": [" Paris", " Rome"], "messages": [SYSTEM_MESSAGE, *MESSAGES]}
    local = load_lm(
        INSTRUCT_MODEL if is_chat else SMALL_MODEL, dtype="float32", mode=mode, cache=False
    )
    response = send_request(connect(ollama, f"ollama/{mode}"), **hints)
    assert has_exact_scores(response)
    assert get_scores(response) == pytest.approx(get_scores(send_request(local, **hints)), abs=0.1)


def test_ollama_disables_reasoning(ollama, instruct_gguf):
    ollama.create_model("switch", instruct_gguf, GO_TEMPLATE + GO_SWITCH)
    response = send_request(connect(ollama, "ollama/switch"), max_tokens=4)
    assert response.text.strip()
    assert response.usage.output_tokens <= 4


def test_ollama_reasoning_is_not_taken_as_the_answer(ollama, instruct_gguf):
    """The model never closes the block, so it gives no answer, although it names a choice."""
    ollama.create_model("always", instruct_gguf, GO_TEMPLATE)
    lm = connect(ollama, "ollama/always", window=128, retries=0)
    with pytest.raises(CompletionError):
        send_request(lm, choices=[" Paris", " Rome"])


def test_transformers_serve(project, capsys, capitals):
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        unavailable("needs fastapi and uvicorn")
    port = find_free_port()
    options = ["--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", WEIGHTS, *options]
    with run_server(command, port, HF_HUB_OFFLINE="1") as server:
        lm = load_from_config(project, f"openai/{WEIGHTS}", server.url)
        check_program(capsys, "server")
        assert {country: predict_capital(lm, country) for country in capitals} == capitals
