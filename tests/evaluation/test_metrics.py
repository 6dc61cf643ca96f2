import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from tapp_dspy.errors import TappError
from tapp_dspy.evaluation.metrics import exact_match, official_rouge_l, rouge_l

SCORER = RougeScorer(["rougeL"], use_stemmer=True)
WORDS = ["run", "running", "Runs,", "the", "cat's", "3.14", "café", "cats", "-"]
sentences = st.lists(st.sampled_from(WORDS), max_size=80).map(" ".join)


def compute_score(metric, answer, *references):
    return metric(dspy.Example(references=references), dspy.Prediction(answer=answer))


@given(sentences, st.lists(sentences, min_size=1, max_size=3))
def test_english_rouge_matches_rouge_score(answer, references):
    expected = SCORER.score_multi(references, answer)["rougeL"].fmeasure
    assert compute_score(rouge_l, answer, *references) == pytest.approx(expected)
    assert compute_score(official_rouge_l, answer, *references) == pytest.approx(expected)


@pytest.mark.parametrize("text", ["Привет, мир", "猫が好きです", "สวัสดี", "नमस्ते दुनिया", "é"])
def test_identical_text_scores_1_in_any_script(text):
    assert compute_score(rouge_l, text, text) == compute_score(exact_match, text, text) == 1
    assert compute_score(official_rouge_l, text, text) == 0


def test_non_latin_text_gets_partial_credit():
    assert compute_score(rouge_l, "добрый день", "добрый вечер") == 0.5
    assert compute_score(rouge_l, "犬が好き", "猫が好き") == 0.75
    assert compute_score(rouge_l, "Левски 1948", "Локомотив 1948") == 0.5


def test_exact_match_ignores_case_punctuation_and_whitespace():
    assert compute_score(exact_match, " New  york!", "Boston", "New York") == 1
    assert compute_score(exact_match, "the New York", "New York") == 0


def test_metrics_work_in_dspy_evaluate():
    examples = [dspy.Example(x=x, label=x > 0).with_inputs("x") for x in (0, 1)]
    evaluate = dspy.Evaluate(devset=examples, metric=exact_match, num_threads=1)
    assert evaluate(lambda x: dspy.Prediction(reasoning="so", label=True)).score == 50


def test_metric_rejects_example_without_reference():
    with pytest.raises(TappError, match="neither `references` nor `answer`"):
        rouge_l(dspy.Example(x=1), dspy.Prediction(answer="a"))


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [(-1, 1, 0), (3.14, 314, 0), (1.5, "15", 0), (2.0, 2, 1), (2, "2.00", 1), (2, "two", 0)],
)
def test_exact_match_compares_numbers_by_value(answer, reference, expected):
    assert compute_score(exact_match, answer, reference) == expected
