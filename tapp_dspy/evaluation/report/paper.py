"""The scores reported by Ye et al. (arXiv:2302.14691), for comparison with a run's."""

from tapp_dspy.data.superni import TEST_CATEGORIES
from tapp_dspy.evaluation.conditions import BASE, BUILT_IN_CONDITIONS, METHOD
from tapp_dspy.evaluation.summary import EvalResults

# Without and with the prefix, on all 119 tasks.
MODEL_SCORES = {
    "OPT-6.7B": (18.88, 25.75),
    "Curie": (20.71, 28.44),
    "GPT-J 6B": (27.84, 30.78),
    "OPT-13B": (20.14, 30.61),
    "GPT-NeoX 20B": (25.87, 33.70),
    "OPT-30B": (21.87, 30.16),
    "OPT-66B": (22.70, 33.12),
    "Davinci 175B": (29.72, 37.53),
    "text-curie-001": (25.34, 27.13),
    "text-davinci-001": (32.05, 37.70),
    "text-davinci-002": (40.83, 49.80),
    "text-davinci-003": (49.39, 53.98),
}

# Davinci, on one task of each category.
CONDITION_SCORES = {
    BASE: 29.66,
    METHOD: 44.24,
    "nearest": 44.16,
    "category": 42.43,
    "output": 34.34,
    "few-shot": 56.65,
    "tapp-few-shot": 60.21,
    "few-shot-8": 61.71,
    "random-instruction": 31.18,
    "random-instruction-choices": 38.92,
    "random-input": 44.27,
    "random-output": 38.30,
    "overlap": 42.30,
}


def find_paper_scores(results: EvalResults) -> tuple[str, dict[str, float]]:
    """Return the paper's setting closest to `results`, and its scores for the same conditions."""
    tasks = results.run.record.tasks
    if not all(task.category in TEST_CATEGORIES for task in tasks):
        return "", {}
    setting, scores = "Davinci 175B, one task per category", CONDITION_SCORES
    if len(tasks) > len(TEST_CATEGORIES) and results.conditions.keys() & scores <= {BASE, METHOD}:
        setting = "Davinci 175B, all 119 tasks"
        scores = dict(zip((BASE, METHOD), MODEL_SCORES["Davinci 175B"], strict=True))
    unmodified = dict(results.conditions.items() & BUILT_IN_CONDITIONS.items())
    return setting, {name: score for name, score in scores.items() if name in unmodified}
