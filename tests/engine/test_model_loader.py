"""Loading from the hub cache, against a mock of the hub."""

import hashlib

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory
from transformers import AutoModelForCausalLM

from tapp_dspy.engine.config import EngineConfig
from tapp_dspy.engine.model_loader import LoadedModel, load_model
from tapp_dspy.errors import TappError
from tests.engine.tiny import VOCAB_SIZE, TinyModel, build_config

CONFIG = EngineConfig(name="tests/tiny", device="cpu")


@pytest.fixture
def hub_requests(tmp_path, monkeypatch):
    """Serve a tiny model as `CONFIG.name` to an empty cache. Yields the paths requested."""
    TinyModel(tmp_path / "repository", "llama")
    paths = []

    def respond(request):
        paths.append(request.url.path)
        file = tmp_path / "repository" / request.url.path.rpartition("/")[2]
        headers = {"X-Repo-Commit": "a" * 40}
        if "/resolve/" not in request.url.path or not file.exists():
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = hashlib.sha256(file.read_bytes()).hexdigest()
        return httpx2.Response(200, headers=headers, content=file.read_bytes())

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    transport = httpx2.MockTransport(respond)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=transport))
    yield paths
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize(
    "cached",
    [
        [],
        ["model.safetensors"],
        ["model.safetensors", "tokenizer_config.json"],
        ["tokenizer_config.json", "tokenizer.json"],
    ],
)
def test_partly_cached_model_is_completed_and_then_needs_no_request(hub_requests, cached):
    for filename in "config.json", *cached:
        huggingface_hub.hf_hub_download(CONFIG.name, filename)
    assert len(load_model(CONFIG).tokenizer) == VOCAB_SIZE
    hub_requests.clear()
    assert load_model(CONFIG).identity.startswith("local/tests/tiny@aaaaaaaaaaaa:")
    assert hub_requests == []


def test_context_window_comes_from_the_text_config():
    model = AutoModelForCausalLM.from_config(build_config("gemma3", max_position_embeddings=5000))
    assert LoadedModel(model, None, "").max_model_len == 5000


@pytest.mark.parametrize(
    ("quantization", "package"),
    [
        ({"quant_method": "awq", "bits": 4}, "gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "optimum"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "compressed-tensors"}, "compressed.tensors"),
    ],
)
def test_quantized_checkpoint_names_the_missing_package(tmp_path, quantization, package):
    config = TinyModel(tmp_path, "llama").config
    build_config("llama", quantization_config=quantization).save_pretrained(tmp_path)
    with pytest.raises(TappError, match=f"needs a package that is not installed: .*{package}"):
        load_model(config)
