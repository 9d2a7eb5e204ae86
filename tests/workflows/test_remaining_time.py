import heapq

import numpy as np
import pytest

from bids_app.execution.remaining_time import RemainingTimeEstimator

FOLD_SECONDS = {"dsbgm": 8.0, "constant": 0.1, "tangent-ridge": 2.0}
IMPORT_SECONDS = 15


def simulate_queue(durations, worker_count):
    """Return (end time, job index) in order of completion. Each worker starts with its imports."""
    available_times, completions = [IMPORT_SECONDS] * worker_count, []
    for job_index, duration in enumerate(durations):
        end_time = heapq.heappop(available_times) + duration
        heapq.heappush(available_times, end_time)
        completions.append((end_time, job_index))
    return sorted(completions)


@pytest.mark.parametrize("worker_count", [1, 2, 8])
@pytest.mark.parametrize("time_scale", [1, 1000])
def test_estimate_seconds_unequal_jobs_is_within_factor_of_two(worker_count, time_scale):
    categories = list(FOLD_SECONDS) * 25
    noise = np.random.default_rng(0).uniform(0.8, 1.2, len(categories))
    durations = time_scale * noise * [FOLD_SECONDS[name] for name in categories]
    completions = simulate_queue(durations, worker_count)
    estimator, ratios = RemainingTimeEstimator(categories, worker_count), []
    for end_time, job_index in completions[:-worker_count]:
        estimator.record_completion(job_index, end_time)
        if (seconds := estimator.estimate_seconds()) is not None:
            ratios.append(seconds / (completions[-1][0] - end_time))
    assert len(ratios) > len(categories) / 2
    assert 0.5 < min(ratios) <= max(ratios) < 2


def test_estimate_seconds_long_first_job_accounts_for_concurrent_jobs():
    estimator = RemainingTimeEstimator(["participant"] * 8, worker_count=4)
    estimator.record_completion(0, 600)
    assert estimator.estimate_seconds() == 600


def test_estimate_seconds_only_warmup_jobs_returns_none():
    estimator = RemainingTimeEstimator(["fold"] * 8, worker_count=2)
    estimator.record_completion(1, 5)
    assert estimator.estimate_seconds() is None
