"""Downloads, from a server on loopback."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tapp_dspy.data import download
from tapp_dspy.data.download import NEWS, SUPERNI
from tapp_dspy.evaluation.transforms import NoiseCorpus
from tests.evaluation.toy import write_superni


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The served SuperNI directory, and the names of the requested files."""
    requested = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested.append(self.path.rpartition("/")[2])

        def log_error(self, *_):
            pass

    root = tmp_path / "served"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv(download.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(download, "get_cache_directory", lambda name: tmp_path / "cache")
        yield write_superni(root / SUPERNI.name / SUPERNI.commit), requested
        server.shutdown()


def test_eval_downloads_only_needed_files_once(tapp, mirror, tmp_path, model):
    for out in ("first", "second"):
        assert tapp("eval", "--tasks", "task001", "--out", tmp_path / out)[0] == 0
    assert mirror[1] == ["test_tasks.txt", "task001_parity.json"]
    summary = json.loads((tmp_path / "second" / "summary.json").read_text())
    assert summary["conditions"]["tapp"]["score"] == 100


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tasks/task001_parity.json", None, "the server answered 404"),
        ("tasks/task001_parity.json", '{"Definition": [', "it is not valid JSON"),
        ("splits/default/test_tasks.txt", "<html>Sign in</html>", "not a list of tasks"),
        ("splits/default/test_tasks.txt", "task1/../../x", "not a list of tasks"),
    ],
)
def test_invalid_download_is_reported_and_discarded(tapp, mirror, name, content, cause):
    served = mirror[0] / name
    original = served.read_text()
    served.unlink() if content is None else served.write_text(content)
    code, _, stderr = tapp("eval", "--conditions", "base", "--dry-run")
    assert code == 2 and cause in stderr and not (SUPERNI.directory / name).exists()
    served.write_text(original)
    assert tapp("eval", "--conditions", "base", "--dry-run")[0] == 0


def test_noise_corpus_downloads_news_by_default(mirror, tmp_path):
    served = tmp_path / "served" / NEWS.name / NEWS.commit / "NTREX-128"
    served.mkdir(parents=True)
    (served / "newstest2019-src.eng.txt").write_bytes(b"Rain fell on Leith.\r\n\r\n")
    corpus = NoiseCorpus(None, None)
    assert (corpus.sentences, corpus.words) == (["Rain fell on Leith."], ["fell", "on"])
