"""Mode detection, the identity of a server's weights, and the response cache."""

import stat

import dspy
import pytest
from dspy.clients.cache import Cache
from dspy.utils.exceptions import LMConfigurationError

from tapp_dspy import TAPP, load_lm
from tapp_dspy.backends.bridge import get_backend
from tapp_dspy.backends.remote.errors import UnreachableError
from tests.backends.client import PROMPT, connect, send_request
from tests.backends.fakes import (
    build_completion,
    build_error,
    build_model_list,
    build_ollama_reply,
    find_free_port,
)

OLLAMA_TAGS = {"models": [{"name": "m:latest", "digest": "a" * 64}]}


@pytest.mark.parametrize("model", ["openai/m", "hosted_vllm/m", "lm_studio/m", "llamafile/m"])
@pytest.mark.parametrize(("has_template", "mode"), [(True, "chat"), (False, "completion")])
def test_mode_follows_the_chat_template_not_the_provider(start_server, model, has_template, mode):
    server = start_server(has_template=has_template)
    lm = connect(server, model)
    send_request(lm)
    assert get_backend(lm).chat == ("messages" in server.posts[0].body) == has_template
    assert lm.model == connect(server, model, mode=mode).model


@pytest.mark.parametrize(
    ("chat_status", "completion_status", "is_chat"),
    [(404, 200, False), (500, 200, False), (400, 200, True), (404, 404, True)],
)
def test_mode_follows_the_endpoint_that_works(
    start_server, chat_status, completion_status, is_chat
):
    routes = {"/v1/chat/completions": build_error(chat_status, "No")}
    if completion_status != 200:
        routes["/v1/completions"] = build_error(completion_status, "No")
    assert get_backend(connect(start_server(routes=routes))).chat == is_chat


@pytest.mark.parametrize(
    ("details", "is_chat"),
    [
        ({"template": "{{ .Prompt }}", "capabilities": ["completion"]}, False),
        ({"template": "<user>{{ .Prompt }}", "capabilities": ["completion"]}, True),
        ({"template": "{{ .Prompt }}", "modelfile": "FROM x\nRENDERER qwen3.5\n"}, True),
    ],
)
def test_ollama_reports_its_template(start_server, details, is_chat):
    server = start_server(routes={"/api/show": details})
    assert get_backend(connect(server, "ollama/m")).chat == is_chat


def test_mode_is_detected_when_a_server_starts_after_load_lm(start_server):
    port = find_free_port()
    lm = load_lm("openai/m", api_base=f"http://127.0.0.1:{port}/v1")
    with pytest.raises(UnreachableError):
        get_backend(lm).check_connection()
    server = start_server(has_template=False, port=port)
    send_request(lm)
    assert server.posts[0].body["prompt"] == PROMPT


def test_identity_is_unchanged_while_one_replica_is_down(start_server):
    first, second = start_server(has_template=False), start_server(has_template=False)
    deployments = [{"api_base": first.url}, {"api_base": second.url}]
    identity = load_lm("hosted_vllm/m", deployments=deployments).model
    first.stop()
    assert load_lm("hosted_vllm/m", deployments=deployments).model == identity


@pytest.mark.parametrize("model", ["openai/m", "together_ai/m"])
def test_missing_chat_template_suggests_completion_mode(start_server, model):
    server = start_server(build_error(400, "This model has no chat template."))
    with pytest.raises(LMConfigurationError, match='mode = "completion"'):
        send_request(connect(server, model, mode="chat"))


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        ("openai/m", *(build_model_list("vllm", root=root) for root in ("org/a", "org/b"))),
        ("openai/m", *(build_model_list("llamacpp", meta={"size": size}) for size in (1, 2))),
        ("ollama/m", OLLAMA_TAGS, {"models": [{"name": "m:latest", "digest": "b" * 64}]}),
    ],
)
def test_first_response_from_changed_weights_is_rejected(start_server, model, before, after):
    server = start_server(build_ollama_reply() | build_completion(), model_list=before)
    lm = connect(server, model)
    assert send_request(lm).text == " Paris"
    server.model_list = after
    with pytest.raises(LMConfigurationError, match=r"weights .* changed"):
        send_request(lm)


@pytest.mark.parametrize("model", ["openai/m", "openai/gpt-4.1-mini"])
def test_response_names_the_model_that_the_server_reports(start_server, model):
    names = [model.removeprefix("openai/"), "snapshot-1", "snapshot-2"]
    lm = connect(start_server(*(build_completion() | {"model": name} for name in names)), model)
    models = [send_request(lm).model for _ in names]
    assert models == [model, f"{model}@snapshot-1", f"{model}@snapshot-2"]


def test_saved_lm_rejects_other_weights(start_server, project):
    server = start_server(model_list=build_model_list("llamacpp", "a.gguf"))
    module = TAPP("question -> answer")
    module.set_lm(load_lm("hosted_vllm/m", api_base=server.url))
    module.save(project / "saved.json")
    server.model_list = build_model_list("llamacpp", "b.gguf")
    module.load(project / "saved.json", allow_unsafe_lm_state=True)
    with pytest.raises(LMConfigurationError, match="was saved as"):
        module(question="?")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Give DSPy a cache on disk only, as a new process would find it."""
    monkeypatch.setattr(dspy, "cache", Cache(True, False, tmp_path / "cache"))
    yield tmp_path / "cache"
    dspy.cache.disk_cache.close()


@pytest.mark.parametrize(
    ("model", "model_list", "settings", "is_cached"),
    [
        ("openai/m", None, {}, False),
        ("openai/m", build_model_list("vllm", root="checkpoints/latest"), {}, False),
        ("openai/gpt-4.1-mini", None, {}, False),
        ("openai/gpt-4.1-mini-2025-04-14", None, {}, True),
        ("openai/m", None, {"revision": "7"}, True),
        ("ollama/m", OLLAMA_TAGS, {}, True),
    ],
)
def test_only_identified_weights_are_cached(
    start_server, cache_directory, model, model_list, settings, is_cached
):
    replies = (build_ollama_reply(text) | build_completion(text) for text in ("old", "new"))
    server = start_server(*replies, model_list=model_list)
    texts = [send_request(load_lm(model, api_base=server.url, **settings)).text for _ in range(2)]
    assert texts == ["old", "old" if is_cached else "new"]


def test_disk_cache_is_private(start_server, cache_directory):
    send_request(load_lm("openai/m", api_base=start_server().url, revision="1"))
    assert {stat.S_IMODE(shard.stat().st_mode) for shard in cache_directory.iterdir()} == {0o700}


def test_cache_key_includes_address_model_mode_revision_and_options(start_server):
    first, second = start_server(), start_server()

    def count_requests(server, model="hosted_vllm/m", revision="1", **settings):
        before = len(server.posts)
        send_request(load_lm(model, api_base=server.url, revision=revision, **settings))
        return len(server.posts) - before

    assert [count_requests(first), count_requests(first, timeout=9)] == [1, 0]
    assert count_requests(second) == count_requests(first, "hosted_vllm/n") == 1
    assert count_requests(first, mode="completion") == count_requests(first, revision="2") == 1
    assert count_requests(first, options={"min_p": 0.1}) == 1
