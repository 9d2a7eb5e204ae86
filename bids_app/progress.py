"""Progress reporting as log lines, which suit both a terminal and a cluster job's log."""

import logging
import time
from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import TypeVar

Item = TypeVar("Item")
MIN_LOG_INTERVAL_SECONDS = 3

log = logging.getLogger(__name__)


def report_progress(
    task: str, completed_count: int, total_count: int, remaining_seconds: float | None
) -> None:
    """Log the progress of `task`, and its remaining time if that is known."""
    remaining = ""
    if remaining_seconds is not None:
        remaining = f", {timedelta(seconds=round(remaining_seconds))} remaining"
    log.info("%s: %d of %d done%s", task, completed_count, total_count, remaining)


def iterate_with_progress(items: Collection[Item], task: str) -> Iterator[Item]:
    """Yield `items`, logging the progress of `task` at most every `MIN_LOG_INTERVAL_SECONDS`."""
    start_time = last_log_time = time.monotonic()
    for completed_count, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if completed_count == len(items) or now - last_log_time > MIN_LOG_INTERVAL_SECONDS:
            remaining_seconds = (now - start_time) * (len(items) / completed_count - 1)
            report_progress(task, completed_count, len(items), remaining_seconds)
            last_log_time = now
