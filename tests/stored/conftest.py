import shutil
from pathlib import Path

import pytest

SAMPLES_DIRECTORY = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def copy_samples(tmp_path, monkeypatch):
    """Make a copy of the samples the working directory: they store relative paths."""
    monkeypatch.chdir(shutil.copytree(SAMPLES_DIRECTORY, tmp_path / "format_1"))
