"""Atomic writes, file locks and the cache directory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from tapp_dspy.errors import TappError


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the user's cache. It may not exist yet."""
    return user_cache_path("tapp-dspy") / name


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.{uuid4().hex[:8]}.part")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, chunks: Iterable[str]) -> None:
    """Write `chunks` to `path`, so that a killed process leaves the old file or the new one."""
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.writelines(chunks)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`. The system releases it if the process is killed."""
    lock = FileLock(f"{path.resolve()}.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise TappError(f"Another run is writing to {path.parent}: wait for it to end.") from None
    try:
        yield
    finally:
        lock.release()
