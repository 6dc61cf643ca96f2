"""A small SuperNI directory, and a scripted model that scores higher on it with a prefix."""

import json

from tapp_dspy.evaluation.dataset import load_superni_dataset
from tapp_dspy.evaluation.experiment import Experiment
from tapp_dspy.evaluation.plan import Plan

PARITY = "Is the number even or odd?"
TITLE = "Write a title for the report."
TASKS = {
    "task001_parity": ("Textual Entailment", PARITY, lambda n: ["even", "odd"][n % 2]),
    "task002_size": (
        "Textual Entailment",
        "Is it small or big?",
        lambda n: ["small", "big"][n > 4],
    ),
    "task003_title": ("Title Generation", TITLE, lambda n: f"secret{n} heading"),
}


def write_superni(directory, instances=10):
    (directory / "tasks").mkdir(parents=True)
    (directory / "splits/default").mkdir(parents=True)
    (directory / "splits/default/test_tasks.txt").write_text("\n".join(TASKS))
    (directory / "extras").mkdir()
    (directory / "extras/news.txt").write_text("Rain fell on the harbour.\nCouncil meets today.\n")
    for name, (category, definition, answer) in TASKS.items():
        task = {
            "Definition": [definition],
            "Categories": [category],
            # The first example repeats an instance, as some of SuperNI's do.
            "Positive Examples": [{"input": f"Item {n}", "output": answer(n)} for n in (0, 51, 52)],
            "Instances": [
                {"id": f"{name}-{n}", "input": f"item {n}", "output": [answer(n)]}
                for n in range(instances)
            ],
        }
        (directory / "tasks" / f"{name}.json").write_text(json.dumps(task))
    return directory


def build_plan(directory, **settings):
    experiment = Experiment(**settings)
    return Plan(experiment, load_superni_dataset(directory, experiment))


def answer_toy_task(request):
    """Answer correctly with a prefix, and without one only on a task's first two items."""
    prompt = request.messages[-1].text
    number = int(prompt.rpartition("item ")[2].partition("\n")[0].rstrip("."))
    if prompt.count("Definition:") == 1 and number >= 2:
        return "no idea"
    target = prompt.rpartition("Definition: ")[2]
    return next(answer(number) for _, text, answer in TASKS.values() if target.startswith(text))
