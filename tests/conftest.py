import logging
import os
import signal
import sys

import dspy
import pytest
from hypothesis import settings

from tapp_dspy.cli import main
from tests.support import shared

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, and the tests of Ctrl-C would then hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def isolated_user_directories(tmp_path_factory):
    """Keep the tests out of the user's config and caches, but reuse downloaded models."""
    from huggingface_hub.constants import HF_HOME

    home = tmp_path_factory.mktemp("home")
    os.environ.pop("TAPP_MODEL", None)
    os.environ.pop("TAPP_CONFIG", None)
    os.environ["HF_HOME"] = HF_HOME
    for name in ("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "DSPY_CACHEDIR"):
        os.environ[name] = str(home / name.lower())
    dspy.configure_cache(enable_disk_cache=False)


@pytest.fixture(scope="session")
def superni():
    return shared("superni")


@pytest.fixture(scope="session")
def paper_demos():
    return shared("tapp-paper") / "demos"


@pytest.fixture
def tapp(monkeypatch, capsys):
    """Run the command line in this process. Returns its exit code, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tapp", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code or 0, *capsys.readouterr())

    yield run
    for name in ("tapp_dspy.adapters.field_request", "dspy.clients.lm"):  # commands mute these
        logging.getLogger(name).setLevel(logging.NOTSET)
