"""Local worker processes, which keep their imports and caches from one job to the next."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, contextmanager

import psutil
from joblib.externals.loky import ProcessPoolExecutor, process_executor

from bids_app.execution.runtime import prepare_process
from bids_app.settings import GroupSettings, Settings


class WorkerPool(AbstractContextManager):
    """Workers that start on demand, and are killed on exit.

    Each has its own executor: in a shared one, a killed process fails every running job.
    """

    def __init__(self) -> None:
        self._started: list[ProcessPoolExecutor] = []
        self._idle: list[ProcessPoolExecutor] = []
        self.worker_count = self.thread_count = 0

    def __exit__(self, *exception_info: object) -> None:
        self._kill_workers()

    def set_allocation(self, worker_count: int, thread_count: int) -> None:
        """Kill the workers, unless they were started for the same allocation."""
        if (self.worker_count, self.thread_count) != (worker_count, thread_count):
            self._kill_workers()
        self.worker_count, self.thread_count = worker_count, thread_count

    @contextmanager
    def acquire_worker(self, settings: Settings) -> Iterator[ProcessPoolExecutor]:
        """Yield an idle or a new worker. It is reused unless its process was lost."""
        try:
            worker = self._idle.pop()
        except IndexError:
            arguments = settings, self.thread_count, os.getpid()
            worker = ProcessPoolExecutor(1, initializer=_start_worker, initargs=arguments)
            self._started.append(worker)
        is_alive = True
        try:
            yield worker
        except BrokenExecutor:
            is_alive = False
            raise
        finally:
            if is_alive:
                self._idle.append(worker)

    def _kill_workers(self) -> None:
        for worker in self._started:
            worker.shutdown(kill_workers=True)
        self._started, self._idle = [], []


def _start_worker(settings: Settings, thread_count: int, parent_pid: int) -> None:
    def exit_with_parent() -> None:
        try:
            psutil.Process(parent_pid).wait()
        finally:
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    if isinstance(settings, GroupSettings):  # loky would take the feature cache for a memory leak
        process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    prepare_process(settings, thread_count)
