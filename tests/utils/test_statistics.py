from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tapp_dspy.utils.statistics import compute_clustered_interval, compute_score_interval

distinct = st.lists(st.integers(-100, 100), min_size=2, max_size=20, unique=True)


@given(distinct, st.integers(1, 20))
def test_repeating_a_tasks_instances_adds_no_certainty(means, copies):
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    interval = compute_clustered_interval([[mean] * copies for mean in means])
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))


@given(distinct)
def test_one_task_gets_the_interval_of_its_instances(values):
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    interval = compute_clustered_interval([values])
    assert (interval.low, interval.high) == pytest.approx(tuple(expected))


def test_intervals_cover_the_truth_95_times_in_100():
    random = Random(0)

    def trial():
        effects = [random.gauss(0, 15) for _ in range(12)]
        return [[random.gauss(one, 30) for _ in range(random.randint(8, 12))] for one in effects]

    covered = sum(compute_clustered_interval(trial()).sign == 0 for _ in range(1000))
    assert 930 <= covered <= 970


def test_a_few_draws_that_agree_prove_nothing():
    assert compute_clustered_interval([[100]]).low is None
    assert compute_clustered_interval([[100, 100, 100]]).sign == 0
    assert compute_clustered_interval([[100] * 6]).sign == 1


def test_a_difference_of_scores_stays_possible():
    interval = compute_score_interval([[0], [50]])
    assert (interval.low, interval.mean, interval.high) == (-100, 25, 100)
