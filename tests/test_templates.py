import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapp_dspy import TAPP, TappError
from tapp_dspy.adapters.field_specs import build_text_signature
from tapp_dspy.templates import DELIMITER, FLAN_TEMPLATES, Template, load_templates
from tests.support import Scripted

SIZE = build_text_signature("Is it big or small?", ["big", "small"])
PIECES = ["{input}", "{0}", "{", "}", "\n", "OPTIONS:", "x", " "]
HOSTILE = st.lists(st.sampled_from(PIECES)).map("".join)


def test_flan_lists_the_options_and_words_each_shot_in_full():
    module = TAPP(SIZE, None, template="flan")
    module.demos = [{"input": "An ant.", "answer": "small"}]
    asked = "Is it big or small?\n\n{}\nOPTIONS:\n- big\n- small\nAnswer:"
    expected = f"{asked.format('An ant.')} small\n\n\n{asked.format('A whale.')}"
    assert module.render(input="A whale.") == expected


def test_the_second_template_is_the_layout_of_tapp():
    plain, templated = (TAPP(SIZE, None, template=name) for name in (None, "flan-2"))
    assert templated.render(input="A whale.") == plain.render(input="A whale.")


def test_a_template_survives_saving_and_its_delimiter_ends_the_answer(tmp_path):
    TAPP("q -> a", template="{input} so").save(tmp_path / "module.json")
    module = TAPP("q -> a")
    module.load(tmp_path / "module.json")
    backend = Scripted(f" one\n\ntwo{DELIMITER}three")
    with dspy.context(lm=backend.lm()):
        assert module(q="Why").a == "one\n\ntwo"
    assert backend.prompts[0].endswith(f"{DELIMITER}Why so")


def test_there_are_ten_and_three_are_turned_around():
    assert (len(set(FLAN_TEMPLATES)), sum(one.is_inverted for one in FLAN_TEMPLATES)) == (10, 3)


@given(HOSTILE, HOSTILE)
def test_text_stays_text(text, task):
    template = Template("<{task}> [{input}]{options}").partial(task=task)
    head, row = template.format_question("", text, ["a"])
    assert head == f"<{task}> ["
    assert row.count("\nOPTIONS:") == 1
    assert DELIMITER not in row
    assert row.count("{") == text.count("{")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("flam", "no template 'flam'"),
        ("{instruction}", "needs one"),
        ("{input} {", "stray brace"),
        ("{input.__class__}", "not {input.__class__}"),
        ("{input!r}", "in that form"),
        ("{output}?", "only for tuning"),
    ],
)
def test_a_bad_template_is_refused_when_the_module_is_built(text, cause):
    with pytest.raises(TappError, match=cause):
        TAPP("q -> a", template=text)


def test_a_file_as_windows_saves_it(tmp_path):
    (path := tmp_path / "t.toml").write_bytes(b'\xef\xbb\xbftemplates = ["""{input}\r\nSo:"""]\r\n')
    assert load_templates(str(path)) == (Template("{input}\nSo:"),)


def test_template_that_ends_in_a_space_puts_one_space_before_an_answer():
    module = TAPP("q -> a", None, template="{input}\nOutput: ")
    module.demos = [{"q": "1", "a": "2"}]
    assert module.render(q="3") == "1\nOutput: 2\n\n\n3\nOutput:"
