"""Loads a Hugging Face model and its tokenizer."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from tapp_dspy.engine.config import EngineConfig
from tapp_dspy.engine.threads import require_original_process
from tapp_dspy.errors import TappError, describe_error

# For a model whose config has no context window; the paper uses the same value.
_DEFAULT_MAX_MODEL_LEN = 2048
_DISABLED = {"disable": True}


@dataclass
class LoadedModel:
    """`identity` changes whenever the weights or their precision do."""

    model: Any
    tokenizer: Any
    identity: str
    _attention_backend: str | None = None

    @property
    def text_config(self) -> Any:
        """The config of the text decoder, which a multimodal checkpoint nests."""
        return self.model.config.get_text_config()

    @property
    def decoder(self) -> Any:
        """The module that maps token ids to the final hidden states."""
        return getattr(self.model.base_model, "language_model", self.model.base_model)

    @property
    def max_model_len(self) -> int:
        return getattr(self.text_config, "max_position_embeddings", _DEFAULT_MAX_MODEL_LEN)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids = self.model.generation_config.eos_token_id
        tokens = [*(ids if isinstance(ids, list) else [ids]), self.tokenizer.eos_token_id]
        return frozenset(token for token in tokens if token is not None)

    @property
    def has_dynamic_rope(self) -> bool:
        """Whether RoPE depends on the longest position in a batch, so keys cannot be shared."""
        rope = str(getattr(self.text_config, "rope_parameters", ""))
        return "dynamic" in rope or "longrope" in rope

    def set_attention_backend(self, name: str) -> None:
        if self._attention_backend != name:
            self.model.set_attn_implementation(name)
            self._attention_backend = name


def load_model(config: EngineConfig) -> LoadedModel:
    """Load `config.name` from a directory, the hub cache or the hub, onto `config.device`."""
    require_original_process()
    name = config.name
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise TappError(f"The model directory {name} does not exist.")
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise TappError(f"The directory {name} contains no finished model: config.json is missing.")
    device = _resolve_device(config.device)
    dtype = _resolve_dtype(config.dtype, device)
    try:
        with hide_loading_bar():
            model, tokenizer = _load_cached(config, dtype) or _load_pretrained(config, dtype)
    except ImportError as error:  # the message names the package, such as a quantization library
        cause = describe_error(error)
        raise TappError(f"{name!r} needs a package that is not installed: {cause}") from error
    except (OSError, ValueError) as error:
        raise TappError(
            f"Cannot load {name!r} from a directory or the hub: check its spelling. "
            f"({describe_error(error)})"
        ) from error
    revision = hash_model_directory(name) or _get_hub_revision(config)
    precision = "int8" if config.dtype == "int8" else str(dtype).removeprefix("torch.")
    identity = f"local/{name}@{revision}:{precision}"
    return LoadedModel(model.to(device).requires_grad_(False), tokenizer, identity)


@contextmanager
def hide_loading_bar() -> Iterator[None]:
    """Hide the progress bar for reading weights. Downloads keep theirs."""
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | _DISABLED))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)


def hash_model_directory(name: str) -> str | None:
    """Return a digest of the files' sizes and times, or None if `name` is not a directory."""
    if not Path(name).is_dir():
        return None
    files = sorted(path for path in Path(name).resolve().iterdir() if path.is_file())
    stats = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(stats).encode()).hexdigest()[:12]


def _get_hub_revision(config: EngineConfig) -> str:
    path = try_to_load_from_cache(config.name, "config.json", revision=config.revision)
    return Path(str(path)).parent.name[:12]  # a snapshot directory is named after its commit


def _load_cached(config: EngineConfig, dtype: torch.dtype) -> tuple[Any, Any] | None:
    """Load a model without a request to the hub. Return None if any of its files is not cached."""
    # Without these files, transformers can build an empty tokenizer instead of raising.
    if Path(config.name).is_dir() or not all(
        try_to_load_from_cache(config.name, filename, revision=config.revision)
        for filename in ("tokenizer_config.json", "tokenizer.json")
    ):
        return None
    with suppress(OSError, ValueError):
        return _load_pretrained(config, dtype, offline=True)
    return None


def _load_pretrained(
    config: EngineConfig, dtype: torch.dtype, *, offline: bool = False
) -> tuple[Any, Any]:
    options: dict[str, Any] = {"revision": config.revision, "trust_remote_code": False}
    options["local_files_only"] = offline
    loader = _select_loader(transformers.AutoConfig.from_pretrained(config.name, **options))
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.name, **options)
    # If peft is installed, transformers looks for an adapter, with separate options.
    options |= {"dtype": dtype, "adapter_kwargs": {"local_files_only": offline}}
    return loader.from_pretrained(config.name, **options), tokenizer


def _select_loader(model_config: Any) -> Any:
    if model_config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    is_causal_lm = type(model_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal_lm and hasattr(model_config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _resolve_device(name: str | None) -> torch.device:
    default = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name is not None and name.partition(":")[0] not in ("cpu", default.type):
        raise TappError(f"The device {name!r} is not available: use {default.type!r}.")
    return default if name is None else torch.device(name)


def _resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    default = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    return default if name in ("auto", "int8") else getattr(torch, name)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
