import pytest

from tests.evaluation.toy import answer_toy_task, write_superni
from tests.support import Scripted


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return write_superni(tmp_path_factory.mktemp("toy"))


@pytest.fixture
def model(monkeypatch):
    """A scripted back end that replaces whichever model a command names."""
    backend = Scripted(answer_toy_task)
    monkeypatch.setattr("tapp_dspy.backends.bridge.load_backend", lambda *_, **__: backend)
    return backend
