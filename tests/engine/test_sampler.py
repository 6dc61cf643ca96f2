import pytest
import torch

from tapp_dspy.engine.sampler import INVALID_TOKEN, RandomSample, SamplingParams, sample_tokens


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1.0}, [10, 50, 0, 25, 15]),
        ({"temperature": 0.5}, [3, 72, 0, 18, 7]),
        ({"temperature": 1.0, "top_k": 2}, [0, 67, 0, 33, 0]),
        ({"temperature": 1.0, "top_p": 0.8}, [0, 56, 0, 28, 17]),
    ],
)
def test_samples_follow_the_distribution(options, expected):
    logits = torch.tensor([[0.1, 0.5, 0, 0.25, 0.15]] * 100).log()
    samples = [RandomSample(row, SamplingParams(1, **options), row / 100) for row in range(100)]
    counts = sample_tokens(logits, samples).bincount(minlength=5).tolist()
    assert counts == pytest.approx(expected, abs=1)
    assert [count == 0 for count in counts] == [count == 0 for count in expected]


def test_non_finite_rows_are_invalid():
    logits = torch.tensor([[0, 1], [torch.nan, 1], [0, torch.inf], [1, torch.nan]])
    samples = [RandomSample(3, SamplingParams(1, temperature=1.0), 0.5)]
    assert sample_tokens(logits, samples).tolist() == [1, *[INVALID_TOKEN] * 3]
