import pytest

from tapp_dspy.data.tables.readers import open_table
from tapp_dspy.data.tables.table import ReadOptions


@pytest.fixture
def open_file(tmp_path):
    def write_and_open(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(path, ReadOptions(**options))

    return write_and_open
