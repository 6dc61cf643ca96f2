import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapp_dspy import TAPP, Demo, Prefix, TappError
from tapp_dspy.adapters.field_specs import build_text_signature

IRREGULAR_TEXT = "Definition : Is it red? \n\nA rose. \n\nOutput:   Yes  "


def test_paper_files_render_byte_for_byte_before_and_after_saving(paper_demos, tmp_path):
    paths = sorted(paper_demos.rglob("*.json"))
    assert len(paths) == 34
    for path in paths:
        texts = json.loads(path.read_bytes())["demo"]
        expected = "\n\n".join([*texts, "Definition: Do it.\n\nInput: x\nOutput:"])
        Prefix.load(path).save(tmp_path / "saved.json")
        for source in (path, tmp_path / "saved.json"):
            module = TAPP(build_text_signature("Do it."), Prefix.load(source))
            assert module.render(input="x") == expected


def test_verbatim_text_is_kept_until_a_field_changes():
    demo = Demo.from_text(IRREGULAR_TEXT)
    assert (demo.instruction, demo.input, demo.output) == ("Is it red?", "A rose.", "Yes")
    assert demo.text == IRREGULAR_TEXT
    changed = demo.model_copy(update={"output": "No"})
    assert changed.text == "Definition: Is it red?\n\nInput: A rose.\nOutput: No"


@given(st.lists(st.builds(Demo, choices=st.tuples(st.text(), st.text()), verbatim=st.none())))
def test_save_and_load_round_trip(tmp_path_factory, demos):
    path = tmp_path_factory.getbasetemp() / "prefix.json"
    prefix = Prefix(demos=demos, source={"seed": 1})
    prefix.save(path)
    assert Prefix.load(path) == prefix


def test_load_accepts_bom_and_crlf(tmp_path):
    path = tmp_path / "prefix.json"
    path.write_bytes(Prefix.default().to_json().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Prefix.load(path) == Prefix.default()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        ("{}".encode("utf-16"), "not UTF-8"),
        (b"{}", "has no `demos`"),
        (b"[1]", "has no `demos`"),
        (b'{"format": 3, "demos": []}', "format 3: upgrade"),
        (b'{"demos": [{"input": "", "output": ""}]}', r"no `demos\[0\].instruction`"),
        (b'{"demos": [], "demo": ["x"]}', "unknown key, `demo`"),
        (b'{"demo": "text"}', "bad `demo`"),
        (b'{"demo": ["text"]}', "no `Output:` line in demonstration 1"),
    ],
)
def test_load_rejects_invalid_file(tmp_path, content, cause):
    path = tmp_path / "prefix.json"
    path.write_bytes(content)
    with pytest.raises(TappError, match=f"prefix.json .*{cause}"):
        Prefix.load(path)
