"""The keys and values of prefixes on disk, for reuse by the next process."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from tapp_dspy.engine.tokenizer import TokenIds
from tapp_dspy.utils.files import get_cache_directory, replace_atomically

_MAX_FILES = 8


def get_cache_path(model_identity: str, token_ids: TokenIds) -> Path:
    key = hashlib.sha256(repr((model_identity, token_ids)).encode()).hexdigest()
    return get_cache_directory("prefixes-1") / f"{key}.safetensors"


def read_kv(path: Path) -> Tensor | None:
    with suppress(OSError, SafetensorError):
        return load_file(path)["kv"]
    return None


def write_kv(path: Path, kv: Tensor) -> None:
    """Write `kv` to `path` and evict the oldest files. A full or read-only disk is not an error."""
    with suppress(OSError, SafetensorError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.chmod(0o700)  # the prefix's text can be recovered from its keys and values
        with replace_atomically(path) as temporary_path:
            save_file({"kv": kv}, temporary_path)
            temporary_path.chmod(0o600)
        for old_path in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MAX_FILES]:
            old_path.unlink()
