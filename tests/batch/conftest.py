from pathlib import Path

import pytest

from tapp_dspy.backends import bridge
from tests.batch.helpers import EchoModel


@pytest.fixture
def model(monkeypatch, tmp_path):
    model = EchoModel()
    monkeypatch.setattr(bridge, "load_lm", model.load)
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("id,text\n1,a\n2,b\n3,c\n")
    return model


@pytest.fixture
def run(tapp, model):
    def run(*arguments, file="in.csv", output="out.csv", instruction="Repeat it."):
        task = ["--instruction", instruction] if instruction else []
        return tapp("run", file, *task, "--output", output, *arguments)

    return run
