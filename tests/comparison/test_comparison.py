import asyncio
import json
import re
import runpy
from contextlib import nullcontext
from dataclasses import replace

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapp_dspy import TAPP, Prefix, TappError
from tapp_dspy.comparison import Comparison, Method, Problem, methods_of
from tapp_dspy.comparison.optimizers import HAS_GEPA, OPTIMIZERS
from tapp_dspy.comparison.report import build_report
from tapp_dspy.evaluation.metrics import exact_match
from tests.support import Scripted

PREFIX_START = Prefix.default().open_demos[0].text


def build_examples(numbers):
    return [dspy.Example(text=f"item{n}", word=f"word{n}").with_inputs("text") for n in numbers]


def build_problem(program=None):
    program = program or dspy.Predict("text -> word")
    return Problem.split("words", program, exact_match, build_examples(range(18)), tests=10)


def answer_word_task(request):
    """Answer correctly after any example, and on even items with only the prefix.

    Among DSPy's formats, only ChatAdapter's is supported.
    """
    text = "\n".join([request.system or "", *(message.text for message in request.messages)])
    *shots, number = re.findall(r"item(\d+)", text)
    knows = shots or (text.strip().startswith(PREFIX_START) and int(number) % 2 == 0)
    word = f"word{number}" if knows else "unsure"
    if not request.system:
        return word
    fields = re.findall(
        r"\[\[ ## (\w+) ## \]\]", request.messages[-1].text.rpartition("Respond")[2]
    )
    return "".join(f"[[ ## {name} ## ]]\n{word}\n" for name in fields) or "prose"


def answer_as_proposer(request):
    """Fill in each requested output field."""
    listed = (request.system or "").partition("output fields")[2].partition("All interactions")[0]
    fields = re.findall(r"`(\w+)` \(", listed)
    assert "JSON object" in request.system
    return json.dumps({name: {} if name == "module_advice" else "Say the word." for name in fields})


def test_comparison_ranks_selects_adapter_and_saves_winner(tmp_path):
    backend, words = Scripted(answer_word_task), build_problem()
    methods = methods_of(["predict", "cot", "tapp", "no-prefix"], ["labeled"], [2, 4])
    standings = Comparison([words], methods, tmp_path, backend.lm()).run()
    summary, actual = standings.summary, standings.summary.methods
    assert (str(standings.best_stock), len(standings.leaders)) == ("predict+labeled@2", 10)
    evens = 10 * sum(int(entry.text[4:]) % 2 == 0 for entry in words.test)
    assert [actual[name].score for name in ("tapp", "no-prefix", "predict")] == [evens, 0, 0]
    assert actual["predict+labeled@2"].against_tapp.mean == 100 - evens
    assert (actual["cot"].adapters, actual["cot"].unparsed) == ({"words": "ChatAdapter"}, 0)
    assert (actual["tapp"].tokens_a_request, actual["tapp+labeled@4"].compile_calls) == (12, 0)
    assert summary.winner.endswith("+labeled@2")
    winner = dspy.load(tmp_path / "winner" / "words", allow_pickle=True)
    assert len(winner.predictors()[0].demos) == 2
    assert summary.winner in (tmp_path / "report.html").read_text()
    calls = len(backend.requests)
    assert Comparison([words], methods, tmp_path, backend.lm()).run().summary == summary
    assert len(backend.requests) == calls


@pytest.mark.parametrize("start", ["predict", "tapp"])
@pytest.mark.parametrize("optimizer", sorted(OPTIMIZERS.keys() - {"reanchor"}))
def test_optimizer_usage_is_tracked_and_labels_are_limited(start, optimizer, tmp_path):
    backend, proposer, words = (
        Scripted(answer_word_task),
        Scripted(answer_as_proposer),
        build_problem(),
    )
    if optimizer == "gepa" and not HAS_GEPA:
        pytest.skip("gepa has no build for this Python")
    other = "bootstrap" if optimizer == "labeled" else "labeled"
    warmup_methods = methods_of(["predict"], [other], [4])
    comparison = Comparison([words], warmup_methods, tmp_path, backend.lm(), candidates=2)
    comparison.proposer = proposer.lm()
    comparison.run()
    backend.requests.clear()
    comparison.methods = [method := Method(start, optimizer, 4)]
    standings = comparison.run()
    assert not standings.failed
    tests = {entry.text for entry in words.test}
    asked = (
        (entry, re.findall(r"item\d+", entry.messages[-1].text)[-1]) for entry in backend.requests
    )
    compiling = [*(request for request, item in asked if item not in tests), *proposer.requests]
    assert standings.ranked[method].compile_calls == len(compiling)
    assert standings.ranked[method].compile_tokens == 12 * len(compiling)
    seen = set(re.findall(r"item\d+", str(compiling)))
    assert seen <= {entry.text for part in words.get_labelled_splits(4) for entry in part}
    assert len(backend.requests) + len(proposer.requests) - len(compiling) in (0, len(tests))
    assert "class TAPP" not in str(compiling)
    assert bool(seen) == (optimizer != "labeled")
    assert all(prompt.startswith(PREFIX_START) == (start == "tapp") for prompt in backend.prompts)


@pytest.mark.parametrize(("failures", "finishes"), [(4, True), (5, False)])
def test_unparsable_proposal_is_retried(failures, finishes, tmp_path):
    proposer = Scripted(
        lambda entry: answer_as_proposer(entry) if len(proposer.requests) > failures else "Hm."
    )
    method, lm = Method("tapp", "copro", 4), Scripted(answer_word_task).lm()
    standings = Comparison([build_problem()], [method], tmp_path, lm, None, proposer.lm(), 2).run()
    assert (method in standings.ranked, len(proposer.requests)) == (finishes, 5)


def test_proposer_adapter_does_not_affect_same_model(tmp_path):
    def answer_or_propose(request):
        is_task = not request.system or "`word`" in request.system
        return answer_word_task(request) if is_task else answer_as_proposer(request)

    lm, method = Scripted(answer_or_propose).lm(), Method("chat-predict", "mipro", 4)
    actual = Comparison([build_problem()], [method], tmp_path, lm, lm, lm, 2).run().ranked[method]
    assert (actual.adapters, actual.score) == ({"words": "ChatAdapter"}, 100)


@pytest.mark.parametrize("helps", [True, False])
def test_new_instruction_counts_only_if_kept(helps, tmp_path):
    def follow_instruction(request):
        prompt = request.messages[-1].text
        number = re.findall(r"item(\d+)", prompt)[-1]
        return f"word{number}" if ("Say the word." in prompt) == helps else "unsure"

    method, lm = Method("tapp", "copro", 4), Scripted(follow_instruction).lm()
    ranked = (
        Comparison(
            [build_problem()], [method], tmp_path, lm, None, Scripted(answer_as_proposer).lm(), 2
        )
        .run()
        .ranked
    )
    assert (ranked[method].new_instructions, ranked[method].score) == (helps, 100)


def test_json_fallback_loses_to_json_adapter(tmp_path):
    backend = Scripted(lambda _: '{"word": "unsure"}')
    ranked = Comparison([build_problem()], [Method("predict")], tmp_path, backend.lm()).run().ranked
    assert ranked[Method("predict")].adapters == {"words": "JSONAdapter"}


def test_adapter_is_reselected_with_demos(tmp_path):
    def answer_xml_without_demos(request):
        if len(request.messages) > 1 or not request.system:
            return answer_word_task(request)
        number = re.search(r"item(\d+)", request.messages[0].text)[1]
        return f"<word>word{number}</word>" if "<word>" in request.system else "prose"

    methods = methods_of(["predict"], ["labeled", "copro"], [4])
    lm, proposer = Scripted(answer_xml_without_demos).lm(), Scripted(answer_as_proposer).lm()
    ranked = Comparison([build_problem()], methods, tmp_path, lm, None, proposer, 2).run().ranked
    actual = [(ranked[method].adapters["words"], ranked[method].score) for method in methods]
    assert actual == [("XMLAdapter", 100), ("ChatAdapter", 100), ("XMLAdapter", 100)]


def test_unchanged_program_reuses_test_results(tmp_path, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "bootstrap", lambda program, _: program)
    backend = Scripted(answer_word_task)
    methods = methods_of(["tapp", "no-prefix"], ["bootstrap"], [4])
    actual = Comparison([build_problem()], methods, tmp_path, backend.lm()).run().summary.methods
    assert actual["tapp+bootstrap@4"].score == actual["tapp"].score > actual["no-prefix"].score
    assert (actual["no-prefix+bootstrap@4"].score, len(backend.requests)) == (0, 20)


def test_backend_error_voids_compile_and_is_retried(tmp_path):
    backend = Scripted(
        lambda request: 1 / 0 if len(backend.requests) == 11 else answer_word_task(request)
    )
    method = Method("tapp", "bootstrap", 4)
    comparison = Comparison([build_problem()], [method], tmp_path, backend.lm())
    assert list(comparison.run().failed) == [method]
    assert comparison.run().ranked[method].score > 0


def test_stock_winner_keeps_its_adapter(tmp_path):
    lm = Scripted(answer_word_task).lm()
    winner = (
        Comparison([build_problem()], [Method("predict", "labeled", 2)], tmp_path, lm).run().winner
    )
    loaded = dspy.load(tmp_path / "winner" / "words", allow_pickle=True)
    answers = loaded(text="item7", lm=lm), asyncio.run(loaded.acall(text="item7", lm=lm))
    assert (winner.start, [entry.word for entry in answers]) == ("predict", ["word7"] * 2)


class Numbering(dspy.Module):
    def __init__(self):
        self.name = dspy.Predict("text -> word")

    def forward(self, text):
        return dspy.Prediction(word=f"word{int(self.name(text=text).word.removeprefix('word'))}")


class Edited(Numbering):
    def forward(self, text):
        return self.name(text=text)


@pytest.mark.parametrize(
    "program", [Numbering(), dspy.BestOfN(dspy.Predict("text -> word"), 2, lambda *_: 1.0, 1.0)]
)
def test_custom_programs_are_scored_on_all_examples(program, tmp_path):
    words = build_problem(program)
    actual = (
        Comparison([words], [], tmp_path, Scripted(answer_word_task).lm())
        .run()
        .summary.methods["tapp"]
    )
    evens = 10 * sum(int(entry.text[4:]) % 2 == 0 for entry in words.test)
    assert (actual.score, actual.errors) == (evens, 0)


@pytest.mark.parametrize("edit", [{"program": Edited()}, {"metric": lambda *_: 0}])
def test_edited_code_is_refused(edit, tmp_path):
    words, lm = (
        replace(build_problem(Numbering()), metric=lambda *_: 1),
        Scripted(answer_word_task).lm(),
    )
    edit.get("metric", words.metric).__qualname__ = words.metric.__qualname__
    Comparison([words], [], tmp_path, lm).run()
    with pytest.raises(TappError, match="has been edited"):
        Comparison([replace(words, **edit)], [], tmp_path, lm).run()


def test_unsupported_step_stays_stock():
    program = Numbering()
    program.caption = dspy.Predict("picture: dspy.Image -> word")
    kinds = [type(step) for step in Method("tapp").prepare_program(program).predictors()]
    assert kinds == [TAPP, dspy.Predict]
    with pytest.raises(TappError, match=r"No step .*picture"):
        Method("tapp").prepare_program(program.caption)


@pytest.mark.skipif(not HAS_GEPA, reason="gepa has no build for this Python")
def test_gepa_forwards_metric_feedback(tmp_path):
    words = replace(
        build_problem(), metric=lambda *_: dspy.Prediction(score=0, feedback="Be brief.")
    )
    proposer, methods = Scripted(answer_as_proposer), [Method("tapp", "gepa", 4)]
    Comparison(
        [words], methods, tmp_path, Scripted(answer_word_task).lm(), None, proposer.lm(), 2
    ).run()
    assert "Be brief." in str(proposer.requests)


def test_prepare_program_converts_nested_steps():
    class Steps(dspy.Module):
        def __init__(self):
            self.steps = [dspy.Predict("a -> b"), dspy.ChainOfThought("b -> c")]

    original = Steps()
    assert [type(step) for step in Method("cot").prepare_program(original).steps] == [
        dspy.ChainOfThought
    ] * 2
    assert [
        len(p.prefix.demos) for p in Method("no-prefix").prepare_program(original).predictors()
    ] == [0, 0]
    assert type(original.steps[0]) is dspy.Predict


@given(st.lists(st.integers(0, 20)).filter(lambda numbers: len(set(numbers)) > 1), st.integers())
def test_splits_are_disjoint_and_complete(numbers, seed):
    actual = Problem.split(
        "p", dspy.Predict("text -> word"), exact_match, build_examples(numbers), seed=seed
    )
    texts = [entry.text for entry in (*actual.train, *actual.validation, *actual.test)]
    assert sorted(texts) == sorted({f"item{n}" for n in numbers})
    assert sum(map(len, actual.get_labelled_splits(actual.max_labels))) == len(texts) - len(
        actual.test
    )


def test_problem_rejects_invalid_arguments():
    with pytest.raises(TappError, match="share an input: item1"):
        Problem(
            "p",
            dspy.Predict("text -> word"),
            exact_match,
            build_examples([1]),
            [],
            build_examples([1]),
        )
    with pytest.raises(TappError, match=r"with dspy\.Predict"):
        build_problem(TAPP("text -> word"))
    (pinned := dspy.Predict("text -> word")).set_lm(Scripted(answer_word_task).lm())
    with pytest.raises(TappError, match="its own `lm`"):
        build_problem(pinned)
    with pytest.raises(TappError, match="returned None"):
        replace(build_problem(), metric=lambda *_: None).score_prediction(*build_examples([1, 1]))


def test_gepa_is_refused_where_it_is_not_installed(tmp_path, monkeypatch):
    monkeypatch.setattr("tapp_dspy.comparison.runner.HAS_GEPA", False)
    lm, methods = Scripted(answer_word_task).lm(), [Method("tapp", "gepa", 4)]
    with pytest.raises(TappError, match="needs the gepa package"):
        Comparison([build_problem()], methods, tmp_path, lm, None, lm).run()


USER_CODE = """
SUFFIX = "a"
calls = []

def clean(text):
    calls.append(text)
    return text.removesuffix(SUFFIX)

def metric(example, prediction):
    return all(clean(word) == example.word for word in [prediction.word])

def unrelated():
    return 1
"""


@pytest.mark.parametrize(
    ("old", "new", "is_refused"),
    [("removesuffix", "removeprefix", True), ('"a"', '"b"', True), ("return 1", "return 2", False)],
)
def test_edited_helper_or_constant_is_refused(tmp_path, old, new, is_refused):
    def run_comparison(filename, source):
        (tmp_path / filename).write_text(source)
        problem = replace(build_problem(), metric=runpy.run_path(tmp_path / filename)["metric"])
        Comparison([problem], [], tmp_path / "out", Scripted(answer_word_task).lm()).run()

    run_comparison("first.py", USER_CODE)
    with pytest.raises(TappError, match="has been edited") if is_refused else nullcontext():
        run_comparison("second.py", USER_CODE.replace(old, new))


def test_report_shows_predictions_and_only_present_columns(tmp_path):
    methods, lm = methods_of(["predict"], ["labeled"], [2]), Scripted(answer_word_task).lm()
    report = build_report(Comparison([build_problem()], methods, tmp_path, lm).run())
    sections = {section.name: section for section in report.sections}
    (table,) = sections["examples"].tables
    text, expected, winner, reference = map(str, table.rows[0])
    assert table.header == ["Input", "Expected", "predict+labeled@2", "tapp"]
    assert (winner, reference) == (expected, "unsure") and expected == text.replace("item", "word")
    assert list(report.glossary) == ["tapp", "predict", "+labeled@N"]
    assert "Reworded" not in (tmp_path / "report.html").read_text("utf-8")
    assert [axes.get_xlim()[0] for axes in sections["cost"].plot().axes] == [0, 0]


def test_reanchor_corrects_a_biased_model_with_one_call_per_label(tmp_path):
    def favour_even(request):
        numbers = re.findall(r"item(\d+)", request.messages[-1].text)
        return [0.0, -1.0 if int(numbers[-1]) % 2 else -3.0] if numbers else [0.0, 0.0]

    examples = [
        dspy.Example(text=f"item{n}", parity=["even", "odd"][n % 2]).with_inputs("text")
        for n in range(30)
    ]
    program = dspy.Predict("text -> parity: Literal['even', 'odd']")
    problem = Problem.split("parity", program, exact_match, examples, tests=10)
    lm, method, shared_cache = (
        Scripted(favour_even).lm(),
        Method("tapp", "reanchor", 16),
        dspy.cache,
    )
    standings = Comparison([problem], [method], tmp_path, lm).run()
    assert standings.ranked[Method("tapp")].score < standings.ranked[method].score == 100
    assert (standings.ranked[method].compile_calls, dspy.cache) == (16, shared_cache)
    winner = dspy.load(tmp_path / "winner" / "parity", allow_pickle=True)
    assert winner(text="item101", lm=lm).parity == "odd"
