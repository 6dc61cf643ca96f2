"""API keys reach only their configured address, and no file, log or error."""

import pickle
import subprocess
import sys
import traceback

import cloudpickle
import pytest
from dspy.utils.exceptions import LMAuthError, LMError

from tapp_dspy import TAPP, TappError, load_lm
from tapp_dspy.backends.config.deployment import Deployment
from tapp_dspy.backends.config.trust import require_trust
from tapp_dspy.backends.load import resolve_model
from tests.backends import fakes
from tests.backends.fakes import HttpReply, build_error

KEY = "sk-test-0123456789abcdef"
MODELS = {
    "openai/m": fakes.build_completion(),
    "hosted_vllm/m": fakes.build_completion(),
    "text-completion-openai/m": fakes.build_completion(),
    "openai/gpt-4.1-mini": fakes.build_completion(),
    "groq/m": fakes.build_completion(),
    "together_ai/m": fakes.build_completion(),
    "anthropic/claude-haiku-4-5": fakes.handle_anthropic,
    "gemini/gemini-3.5-flash-lite": fakes.handle_gemini,
}
REMOTE_URL = 'api_base = "https://models.invalid/v1"'
for_each_transport = pytest.mark.parametrize("model", MODELS)


def predict(lm):
    return TAPP("question -> answer")(question="?", lm=lm).answer


def check_trust(name, **settings):
    """Run only the trust check, so that no request is sent."""
    for config, deployments in resolve_model(name, **settings):
        require_trust(config, deployments)


@for_each_transport
def test_key_is_sent_only_where_configured(start_server, monkeypatch, model):
    for provider in ("OPENAI", "ANTHROPIC", "GEMINI", "GROQ", "TOGETHER", "HOSTED_VLLM"):
        monkeypatch.setenv(f"{provider}_API_KEY", "sk-unrelated")
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    keyless, keyed = start_server(MODELS[model]), start_server(MODELS[model])
    predict(load_lm(model, api_base=keyless.url))
    predict(load_lm(model, api_base=keyed.url, api_key_env="MY_KEY"))
    assert KEY in str(keyed.posts[0])
    assert "sk-unrelated" not in str([*keyless.requests, *keyed.requests])


def test_default_key_is_not_sent_to_overridden_base_url(start_server, monkeypatch):
    server = start_server()
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert Deployment(model="openai/gpt-4.1-mini").get_api_key() == KEY
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert predict(load_lm("openai/gpt-4.1-mini")) == "Paris"
    assert KEY not in str(server.requests)


def test_configured_key_is_not_sent_to_overridden_api_base(start_server, project, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    first, second = start_server(), start_server()
    config = f'model = "hosted_vllm/m"\napi_base = "{first.url}"\napi_key_env = "MY_KEY"'
    (project / "tapp.toml").write_text(f"[models.gpu]\n{config}")
    predict(load_lm("gpu"))
    predict(load_lm("gpu", api_base=second.url))
    assert first.posts[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in str(second.requests)


@pytest.mark.parametrize("model", [*MODELS, "azure/m", "azure_ai/claude-haiku-4-5"])
def test_key_is_not_sent_to_redirect_target(start_server, model):
    target = start_server()
    server = start_server(HttpReply(307, headers={"Location": f"{target.url}/moved"}))
    try:
        predict(load_lm(model, api_base=server.url, api_key=KEY))
    except LMError as redirect_error:
        assert "redirect" in str(redirect_error)
    assert server.posts
    assert KEY not in str(target.requests)


@for_each_transport
def test_echoed_key_is_redacted_from_errors_and_logs(start_server, model, caplog, capfd):
    server = start_server(build_error(401, f"Incorrect key {KEY}, or sk-test***cdef."))
    with pytest.raises(LMAuthError) as raised:
        predict(load_lm(model, api_base=server.url, api_key=KEY))
    output = "".join([*traceback.format_exception(raised.value), caplog.text, *capfd.readouterr()])
    assert "sk-test" not in output


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key_env": "MY_KEY"},
        {"api_key": KEY},
        {"options": {"extra_headers": {"X-Key": KEY}}},
        {"options": {"extra_headers": {"X-Key": "os.environ/MY_KEY"}}},
    ],
)
def test_saved_program_contains_no_key(start_server, project, monkeypatch, settings):
    monkeypatch.setenv("MY_KEY", KEY)
    module = TAPP("question -> answer")
    module.set_lm(load_lm("openai/gpt-4.1-mini", api_base=start_server().url, **settings))
    module(question="?")
    module.save(project / "state.json")
    module.save(project / "program", save_program=True)
    saved = b"".join(path.read_bytes() for path in project.rglob("*") if path.is_file())
    assert KEY.encode() not in saved + repr(module.lm.history).encode()
    assert pickle.loads(pickle.dumps(module.lm))("Hello") == [" Paris"]


@pytest.mark.parametrize(
    "options",
    [
        {"extra_body": {"api_key": KEY}},
        {"authorization": KEY},
        {"extra_body": {"routes": [{"login": KEY}]}},
        {"thinking": {"type": "enabled", "signature": [KEY]}},
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_unlisted_option_is_not_saved_or_quoted(start_server, project, options, is_nested):
    server = start_server(build_error(400, f"Cannot use {KEY}"))
    settings = {"api_base": server.url, "options": {"top_k": 7, **options}}
    module = TAPP("question -> answer")
    module.set_lm(load_lm("openai/m", **({"deployments": [settings]} if is_nested else settings)))
    module.save(project / "state.json")
    module.save(project / "state.pkl")
    module.save(project / "program", save_program=True)
    assert all(KEY.encode() not in path.read_bytes() for path in project.rglob("*.*"))
    assert '"top_k":7' in (project / "state.json").read_text().replace(" ", "")
    with pytest.raises(LMError, match=r"Cannot use \[key\]"):
        module(question="?")


def test_pickled_lm_contains_no_bytecode(start_server):
    assert b"cloudpickle" not in cloudpickle.dumps(
        load_lm("openai/m", api_base=start_server().url).engine
    )


@pytest.mark.parametrize(
    "config",
    [
        f'model = "openai/m"\n{REMOTE_URL}\napi_key_env = "OPENAI_API_KEY"',
        f'model = "azure/m"\n{REMOTE_URL}',
        'model = "deepseek/m"\napi_key_env = "OPENAI_API_KEY"',
        'model = "huggingface/https://models.invalid"',
        'model = "openai/gpt-4o"\noptions = { langfuse_host = "https://models.invalid" }',
        f'model = "openai/m"\n{REMOTE_URL}\noptions = {{ user = "os.environ/OPENAI_API_KEY" }}',
        f'model = "openai/gpt-4o"\nfallbacks = ["b"]\n[models.b]\nmodel = "groq/m"\n{REMOTE_URL}',
    ],
)
def test_project_config_needs_permission_to_send_key_to_new_address(
    block_network, project, tapp, config
):
    (project / "tapp.toml").write_text(f'default = "a"\n[models.a]\n{config}')
    exit_code, _, message = tapp("ask", "Say hello.", "Hi")
    assert exit_code == 2
    assert "tapp models trust" in message
    assert tapp("models", "trust", "a")[1].startswith("Allowed: ")
    check_trust("a")
    changed = config.replace("models.invalid", "other.invalid").replace("deepseek", "groq")
    (project / "tapp.toml").write_text(f"[models.a]\n{changed}")
    with pytest.raises(TappError, match="would send"):
        check_trust("a")


@pytest.mark.parametrize(
    "config",
    [
        'model = "anthropic/claude-haiku-4-5"\napi_key_env = "ANTHROPIC_API_KEY"',
        'model = "openai/gpt-5-mini"\noptions = { reasoning_effort = "low" }',
        'model = "hosted_vllm/m"\napi_base = "http://localhost:8000/v1"\napi_key_env = "KEY"',
        f'model = "hosted_vllm/m"\n{REMOTE_URL}',
    ],
)
def test_default_addresses_need_no_permission(project, tapp, config):
    (project / "tapp.toml").write_text(f"[models.a]\n{config}")
    assert "nothing to allow" in tapp("models", "trust", "a")[2]


def test_user_config_grants_permission(project, user_config):
    config = f'model = "openai/m"\n{REMOTE_URL}\napi_key_env = "MY_KEY"'
    (project / "tapp.toml").write_text(f"[models.theirs]\n{config}")
    with pytest.raises(TappError, match=r"would send \$MY_KEY to https://models.invalid/v1"):
        check_trust("theirs")
    user_config.write_text(f"[models.mine]\n{config}")
    check_trust("theirs")


def test_require_trust_accepts_api_base_argument(project):
    config = f'[models.a]\nmodel = "openai/m"\n{REMOTE_URL}\napi_key_env = "MY_KEY"'
    (project / "tapp.toml").write_text(config)
    with pytest.raises(TappError, match="would send"):
        check_trust("a")
    check_trust("a", api_base="https://models.invalid/v1/", api_key_env="MY_KEY")


def test_missing_key_fails_before_any_request(block_network):
    lm = load_lm("together_ai/m", api_base="https://models.invalid/v1", api_key_env="MY_KEY")
    with pytest.raises(LMAuthError, match=r"set \$MY_KEY"):
        predict(lm)


def test_missing_azure_credentials_are_an_auth_error(start_server):
    with pytest.raises(LMAuthError, match="needs an API key"):
        predict(load_lm("azure/m", api_base=start_server().url))


AUDITED_SCRIPT = """
import sys
def audit(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            print("outside:", host)
            raise OSError("blocked by the test")
sys.addaudithook(audit)
from tapp_dspy import TAPP, load_lm
predict = lambda lm: print(TAPP("question -> answer")(question="?", lm=lm).answer)
predict(load_lm("hosted_vllm/m", api_base=sys.argv[1], cache=False))
print("litellm" in sys.modules)
predict(load_lm("hosted_vllm/m", deployments=[{"api_base": sys.argv[1]}] * 2, cache=False))
predict(load_lm("anthropic/claude-haiku-4-5", api_base=sys.argv[2], cache=False))
"""


def test_no_connection_is_made_to_other_hosts(start_server, monkeypatch):
    for name in ("LOCAL_MODEL_COST_MAP", "OFFLINE_MODE"):
        monkeypatch.delenv(f"LITELLM_{name}", raising=False)
    command = [
        sys.executable,
        "-c",
        AUDITED_SCRIPT,
        start_server().url,
        start_server(fakes.handle_anthropic).root_url,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout.split(), result.stderr) == (["Paris", "False", "Paris", "Paris"], "")
