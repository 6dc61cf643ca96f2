import json
from collections import Counter

import pytest

from tapp_dspy import TappError
from tapp_dspy.tuning.config import TrainingConfig, read_variants
from tapp_dspy.tuning.mixture import Mixture
from tests.support import ROOT


@pytest.fixture
def tables(tmp_path):
    datasets = {"big": (400, "Numbers"), "small": (50, "Numbers"), "other": (50, "Letters")}
    for name, (size, _) in datasets.items():
        rows = "".join(f"{name}-in{n},{name}-out{n}\n" for n in range(size))
        (tmp_path / f"{name}.csv").write_text(f"input,label\n{rows}")
    return [
        {"data": str(tmp_path / f"{name}.csv"), "instruction": "Map it.", "cluster": cluster}
        for name, (_, cluster) in datasets.items()
    ]


def build_examples(tables, **settings):
    return list(Mixture(TrainingConfig.from_preset(tables=tables, **settings)))


def test_data_sets_are_sampled_by_capped_size(tables):
    examples = build_examples(tables, mixing_cap=100, most_examples=300, templates="no-template")
    counts = Counter(example["task"] for example in examples)
    assert counts["big"] / len(examples) == pytest.approx(0.5, abs=0.06)
    assert len({example["prompt"] for example in examples if example["task"] == "big"}) == 300


def test_mixture_is_deterministic_for_a_seed(tables):
    assert build_examples(tables) == build_examples(tables) != build_examples(tables, seed=2)


def test_every_label_of_a_small_table_is_a_target(tables):
    examples = Mixture(TrainingConfig.from_preset(tables=tables[1:2])).iter_training_examples()
    assert {example["completion"] for example in examples} >= {f" small-out{n}" for n in range(50)}


def test_hold_out_excludes_a_cluster_and_rejects_a_typo(tables):
    assert {example["task"] for example in build_examples(tables, hold_out=["numbers"])} == {
        "other"
    }
    assert {example["cluster"] for example in build_examples(tables, clusters=1)} == {"Numbers"}
    with pytest.raises(TappError, match=r"no cluster 'Number'.*Numbers"):
        build_examples(tables, hold_out=["Number"])


def test_prompts_omit_their_target_and_some_are_inverted(tables):
    examples = build_examples(tables, few_shot_share=0.5, shots=3)
    assert not any(
        example["completion"].strip() in example["prompt"].split() for example in examples
    )
    assert {example["prompt"].count("\n\n\n") for example in examples} == {0, 3}
    inverted_count = sum("-in" in example["completion"] for example in examples)
    assert inverted_count / len(examples) == pytest.approx(0.3, abs=0.06)


def test_export_resolves_paths_against_the_experiment_file(tapp, tables, tmp_path):
    table = 'data = "small.csv"\ninstruction = "Map it."\ncluster = "Mine"'
    (file := tmp_path / "tune.toml").write_text(f'templates = "task-name"\n[[tables]]\n{table}')
    command = ["tune", "--experiment", file, "--export", tmp_path / "mix.jsonl"]
    assert [tapp(*command)[0] for _ in range(2)] == [0, 2]
    rows = map(json.loads, (tmp_path / "mix.jsonl").read_text().splitlines())
    assert ("[small] small-in7\nOutput:", " small-out7") in [
        (r["prompt"], r["completion"]) for r in rows
    ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("evals/flan/tune-*.toml")), ids=lambda p: p.name)
def test_experiment_files_have_distinct_variants(path):
    variants = read_variants(path, data="superni")
    assert len(set(variants.values())) == len(variants)


def test_from_preset_accepts_positional_and_keyword_name():
    laptop = TrainingConfig.from_preset("laptop")
    assert laptop == TrainingConfig.from_preset(preset="laptop") != TrainingConfig.from_preset()
