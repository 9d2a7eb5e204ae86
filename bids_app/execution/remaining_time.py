"""The remaining time of a queue of jobs that differ in cost and run concurrently."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean

# Imports and caches slow down the first job of a worker and of a category. Its duration predicts
# later jobs only if it is long enough for that overhead to be negligible.
MIN_WARMUP_SECONDS = 60


class RemainingTimeEstimator:
    """Infers job durations from completion times, and simulates the rest of the queue.

    Parameters
    ----------
    categories : sequence of str
        One for each job, in the order in which jobs start. Jobs of one category have similar costs.
    worker_count : int
        Number of concurrent jobs.
    """

    def __init__(self, categories: Sequence[str], worker_count: int):
        self.categories, self.worker_count = list(categories), worker_count
        self.start_times = [0.0] * worker_count
        self.pending = dict(enumerate(categories))
        self.durations: dict[str, list[float]] = defaultdict(list)

    def record_completion(self, job_index: int, elapsed_seconds: float) -> None:
        """Record that a job has ended, and that the next in the queue has started."""
        category = self.pending.pop(job_index)
        # Nearly simultaneous completions can be reported out of order.
        start_time = self.start_times[min(job_index, len(self.start_times) - 1)]
        duration = elapsed_seconds - start_time
        self.start_times.append(elapsed_seconds)
        is_warmup = job_index < self.worker_count or job_index == self.categories.index(category)
        if not is_warmup or duration >= MIN_WARMUP_SECONDS:
            self.durations[category].append(duration)

    def estimate_seconds(self) -> float | None:
        """Return the time after the last completion, or None while a category has no duration."""
        if not self.durations.keys() >= set(self.pending.values()):
            return None
        now = self.start_times[-1]
        expected = {category: mean(durations) for category, durations in self.durations.items()}
        end_times = [now] * self.worker_count
        for job_index, category in self.pending.items():
            available_time = heapq.heappop(end_times)
            has_started = job_index < len(self.start_times)
            start_time = self.start_times[job_index] if has_started else available_time
            heapq.heappush(end_times, max(now, start_time + expected[category]))
        return max(end_times) - now
