"""Downloads public data files from pinned commits into the user's cache."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx

from tapp_dspy.data import superni
from tapp_dspy.errors import TappError, describe_error
from tapp_dspy.utils.files import get_cache_directory, replace_atomically
from tapp_dspy.utils.validation import MAX_FILE_BYTES, read_text

GITHUB = "https://raw.githubusercontent.com"
MIRROR_VARIABLE = "TAPP_DATA_MIRROR"

Validator = Callable[[Path], object]


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str

    @property
    def directory(self) -> Path:
        return get_cache_directory("data") / self.name / self.commit

    def fetch(self, path: Path, validate: Validator) -> Path:
        """Download `path` unless it is cached. It is kept only if `validate` accepts it."""
        if not path.is_file():
            host = os.environ.get(MIRROR_VARIABLE, GITHUB).rstrip("/")
            url = f"{host}/{self.name}/{self.commit}/{path.relative_to(self.directory).as_posix()}"
            path.parent.mkdir(parents=True, exist_ok=True)
            with replace_atomically(path) as temporary_path:
                _download_file(url, temporary_path, validate)
        return path


SUPERNI = Repository("allenai/natural-instructions", "55a365637381ce7f3748fa2eac7aef1a113bbb82")
NEWS = Repository("MicrosoftTranslator/NTREX", "c9f006f2c132c932b83ccd7aaa6a35930dd9c370")


def fetch_superni(select_names: Callable[[Sequence[str]], Sequence[str]]) -> Path:
    """Download the test tasks that `select_names` returns, and return the SuperNI directory."""
    directory = SUPERNI.directory
    SUPERNI.fetch(superni.get_split_path(directory, "test"), _validate_task_names)
    paths = [
        superni.get_task_path(directory, name)
        for name in select_names(superni.list_task_names(directory, "test"))
    ]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda path: SUPERNI.fetch(path, superni.TaskFile.read), paths))
    return directory


def fetch_news() -> Path:
    """Return the path of a file of English news sentences, one per line (CC BY-SA 4.0)."""
    return NEWS.fetch(NEWS.directory / "NTREX-128" / "newstest2019-src.eng.txt", read_text)


def _validate_task_names(path: Path) -> None:
    """Reject names that are unsafe as file names, and a proxy's sign-in page."""
    names = read_text(path).split()
    if not names or not all(re.fullmatch(r"task[\w.:+-]+", name) for name in names):
        raise TappError("it is not a list of tasks")


def _download_file(url: str, path: Path, validate: Validator) -> None:
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=60) as response:
            if not response.is_success:
                raise TappError(f"the server answered {response.status_code}")
            with path.open("wb") as file:
                for chunk in response.iter_bytes():
                    if file.tell() + file.write(chunk) > MAX_FILE_BYTES:
                        raise TappError(f"it is over {MAX_FILE_BYTES // 2**20} MiB")
        validate(path)
    except (httpx.HTTPError, TappError) as error:
        cause = describe_error(error).replace(str(path), "it").rstrip(".")
        raise TappError(
            f"Could not download {httpx.URL(url).copy_with(userinfo=b'')} ({cause}): "
            "try again, or pass a local copy with --data or --news."
        ) from error
