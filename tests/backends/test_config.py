"""tapp.toml, LiteLLM's model lists, and `tapp models`."""

import pytest

from tapp_dspy import TAPP, TappError, load_lm
from tapp_dspy.backends import load
from tapp_dspy.backends.config.file import Config
from tapp_dspy.backends.load import (
    DEFAULT_MODEL,
    describe_remote_route,
    get_default_model,
    resolve_model,
)
from tests.backends import fakes
from tests.support import ROOT, Scripted

GPU_CONFIG = '[models.gpu]\nmodel = "hosted_vllm/m"\napi_base = "http://127.0.0.1:1/v1"\n'


def get_deployments(name, **settings):
    return [item for _, items in resolve_model(name, **settings) for item in items]


def test_default_model_and_settings_follow_precedence(project, user_config, monkeypatch):
    assert get_default_model() == DEFAULT_MODEL
    user_config.write_text(
        f'default = "users"\n{GPU_CONFIG}window = 1\n{GPU_CONFIG.replace("gpu", "mine")}'
    )
    assert get_default_model() == "users"
    (project / "tapp.toml").write_text(f'default = "projects"\n{GPU_CONFIG}window = 2')
    (project / "below").mkdir()
    monkeypatch.chdir(project / "below")
    assert get_default_model() == "projects"
    monkeypatch.setenv("TAPP_MODEL", "variable")
    assert get_default_model() == "variable"
    assert [get_deployments(name)[0].window for name in ("gpu", "mine")] == [2, None]
    assert get_deployments("gpu", window=3)[0].window == 3


def test_remote_route_names_discovered_file_and_addresses(project, user_config, monkeypatch):
    user_config.write_text(GPU_CONFIG.replace("gpu", "mine"))
    path = project / "tapp.toml"
    local = '[models.small]\nmodel = "local/m"'
    path.write_text(f'default = "mine"\n{GPU_CONFIG}fallbacks = ["openai/gpt-4o"]\n{local}')
    (project / "below").mkdir()
    monkeypatch.chdir(project / "below")
    server = "hosted_vllm/m at http://127.0.0.1:1/v1"
    fallback = "openai/gpt-4o at https://api.openai.com/v1"
    assert describe_remote_route("gpu") == f"{path} routes `gpu` to {server} and {fallback}."
    assert describe_remote_route(None) == f"{path} routes `mine` to {server}."
    for name in ("small", "mine", "openai/gpt-4o", "local/m"):
        assert describe_remote_route(name) is None
    monkeypatch.setenv("TAPP_CONFIG", str(path))
    assert describe_remote_route("gpu") is None


def test_local_directory_is_relative_to_config_file(project, monkeypatch):
    (project / "weights").mkdir()
    (project / "tapp.toml").write_text('[models.a]\nmodel = "local/weights"\ndtype = "int8"')
    monkeypatch.chdir(project / "weights")
    (deployment,) = get_deployments("a", mode="chat")
    assert deployment.name == str(project / "weights")
    assert (deployment.dtype, deployment.mode) == ("int8", "chat")


def test_local_model_can_be_a_fallback(start_server, monkeypatch):
    monkeypatch.setattr(load, "_load_local", lambda deployment: Scripted("Rome"))
    lm = load_lm("openai/m", api_base=start_server(fakes.DISCONNECT).url, fallbacks=["local/m"])
    answer = TAPP("question -> answer")(question="?", lm=lm).get_details()
    assert (answer.value, answer.model) == ("Rome", "scripted/model")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"{GPU_CONFIG}concurency = 2",
            "`concurency` in the model `gpu`.*Did you mean `concurrency`",
        ),
        (f'{GPU_CONFIG}base_url = "x"', "Did you mean `api_base`"),
        (f'{GPU_CONFIG}default = "gpu"', "Unknown setting `default`"),
        (f'defualt = "gpu"\n{GPU_CONFIG}', "Did you mean `default`"),
        (GPU_CONFIG.replace("models", "model"), "Did you mean `models`"),
        (
            GPU_CONFIG.replace("gpu", "gpt-4.1"),
            r'quote a name that has a dot: \[models."gpt-4.1"\]',
        ),
        (f'{GPU_CONFIG}mode = "text"', "`mode`.*'completion' or 'chat'"),
        (f"{GPU_CONFIG}rpm = 0", "`rpm`.*greater than 0"),
        (f'{GPU_CONFIG}fallbacks = "b"', "list of model names"),
        (f'{GPU_CONFIG}fallbacks = ["gpv"]', "Unknown model `gpv`. Did you mean `gpu`"),
        (f'{GPU_CONFIG}deployments = [{{ fallbacks = ["b"] }}]', "`fallbacks`"),
        (f'{GPU_CONFIG}options = {{ base_url = "x" }}', "settings instead"),
        (f'{GPU_CONFIG}dtype = "int8"', "a setting for a local/ model"),
        (f'{GPU_CONFIG}api_key = "sk-secret"', "Remove `api_key`"),
        (f'{GPU_CONFIG}api_key_env = "sk-secret"', "not the key itself"),
        (GPU_CONFIG.replace("http://", "http://me:sk-secret@"), "cannot contain a password"),
        (GPU_CONFIG.replace("http://", ""), "should look like http://"),
        (GPU_CONFIG.replace(":1/", ":sk-secret/"), "should look like http://"),
        ("[models.gpu]\nrpm = 1", "`model`.*missing"),
        ('[models.gpu]\nmodel = "hosted_vllm/m"', "needs an api_base"),
        ('[models]\ngpu = "hosted_vllm/m"', "a model is a table"),
        ("[models.gpu\n", "not valid TOML.*line 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**21, "too large"),
        ('model_list = "absent.yaml"', "no config file"),
        (GPU_CONFIG.replace("gpu", "gpus"), "Unknown model `gpu`. Did you mean `gpus`"),
    ],
    ids=lambda value: value[-24:],
)
def test_invalid_config_raises_without_quoting_values(project, text, message):
    (project / "tapp.toml").write_text(text)
    with pytest.raises(TappError, match=message) as raised:
        resolve_model("gpu")
    assert "sk-secret" not in str(raised.value)


def test_config_with_bom_and_crlf_is_read(project):
    (project / "tapp.toml").write_text(GPU_CONFIG, encoding="utf-8-sig", newline="\r\n")
    assert get_deployments("gpu")[0].address == "http://127.0.0.1:1/v1"


def test_provider_prefix_is_inferred():
    assert get_deployments("gpt-4.1-mini")[0].model == "openai/gpt-4.1-mini"
    assert get_deployments("org/m", api_base="http://127.0.0.1:1")[0].model == "openai/org/m"
    with pytest.raises(TappError, match="Did you mean local/HuggingFaceTB/SmolLM2-135M"):
        resolve_model("HuggingFaceTB/SmolLM2-135M")


def test_litellm_model_list_is_supported(start_server, project, monkeypatch):
    down, up = start_server(fakes.build_error(500, "Oops")), start_server()
    (project / "proxy.yaml").write_text(f"""
model_list:
  - model_name: main
    litellm_params: {{model: openai/a, api_base: {down.url}, api_key: sk-literal, rpm: 60000}}
  - model_name: main
    litellm_params: {{model: openai/a, api_base: {down.url}, stream_timeout: 1}}
  - model_name: spare
    litellm_params:
      model: hosted_vllm/b
      api_base: os.environ/SPARE_URL
      api_key: os.environ/SPARE_KEY
      input_cost_per_token: 0.1
    model_info: {{mode: completion}}
  - model_name: any/*
    litellm_params: {{model: openai/*, api_base: {up.url}}}
  - model_name: vectors
    litellm_params: {{model: text-embedding-3-small}}
    model_info: {{mode: embedding}}
router_settings: {{num_retries: 0, fallbacks: [{{main: [spare]}}], redis_host: unused}}
general_settings: {{master_key: sk-master}}
""")
    monkeypatch.setenv("SPARE_URL", up.url)
    monkeypatch.setenv("SPARE_KEY", "sk-spare")
    (project / "tapp.toml").write_text('model_list = "proxy.yaml"')
    lm = load_lm("main")
    assert TAPP("question -> answer")(question="?", lm=lm).get_details().model == "hosted_vllm/b"
    assert {post.headers.get("authorization") for post in down.posts} == {"Bearer sk-literal", None}
    assert (len(down.posts), up.posts[0].path) == (2, "/v1/completions")
    assert up.posts[0].headers["authorization"] == "Bearer sk-spare"
    assert "sk-" not in str(lm.dump_state())
    assert get_deployments("any/c")[0].model == "openai/c"
    monkeypatch.setenv("TAPP_CONFIG", "proxy.yaml")
    assert list(Config.load().models) == ["main", "spare", "any/*"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model_list:\n - api_key: sk-secret: x", "not valid YAML at line 2"),
        ("model_list: [{api_key: sk-secret}]", "check `model_list.0.model_name`"),
        ("", "check `model_list`"),
        (
            "model_list: [{model_name: a, litellm_params: {model: m}, model_info: {mode: Chat}}]",
            "check `model_list.0.model_info.mode`",
        ),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
            + "model_list: [{model_name: a, litellm_params: {model: openai/m, user: *a40}}]",
            "too large",
        ),
    ],
    ids=range(5),
)
def test_invalid_model_list_raises_without_quoting_values(project, monkeypatch, text, message):
    (project / "proxy.yaml").write_text(text)
    monkeypatch.setenv("TAPP_CONFIG", "proxy.yaml")
    with pytest.raises(TappError, match=message) as raised:
        Config.load()
    assert "sk-secret" not in str(raised.value)


def test_example_config_is_valid_and_needs_no_permission(block_network, monkeypatch, tapp):
    monkeypatch.setenv("TAPP_CONFIG", str(ROOT / "examples" / "tapp.toml"))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    exit_code, table, _ = tapp("models")
    names = {line.split()[0] for line in table.splitlines()[1:]}
    assert exit_code == 0
    assert len(names) == 12
    assert all(get_deployments(name) for name in names)
    assert "$OPENAI_API_KEY is set" in table
    assert "trust" not in table
    assert "sk-secret" not in table


def test_models_check_reports_each_deployment(start_server, project, tapp):
    def handle(body):
        return fakes.build_completion(" positive" if "grammar" in body else " Paris", cached=90)

    healthy = start_server(handle, model_list=fakes.build_model_list("llamacpp"))
    failing = start_server(fakes.build_error(401, "No key"))
    setting = f'deployments = [{{ api_base = "{healthy.url}" }}, {{ api_base = "{failing.url}" }}]'
    (project / "tapp.toml").write_text(GPU_CONFIG + setting)
    exit_code, report, _ = tapp("models", "check", "gpu")
    healthy_report, failing_report = report.split(failing.url, 1)
    assert exit_code == 1
    assert "90 of 100 prompt tokens reused" in healthy_report
    assert "by constrained decoding" in healthy_report
    assert "FAIL" not in healthy_report
    assert failing_report.count("FAIL") == 1
