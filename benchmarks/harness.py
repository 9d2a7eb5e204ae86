"""Wall time and peak memory, measured identically for connectomap and other implementations."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("CONNECTOMAP_TEST_DATA", ROOT.parent / "shared" / "data"))
COMMAND = Path(sys.executable).with_name("connectomap")
PEER_PYTHON = ROOT / "build" / "peers" / "bin" / "python"
THREADS = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))


@dataclass(frozen=True)
class Cost:
    """Wall time, and peak resident memory above that at the start of the measurement."""

    seconds: float
    peak_mb: float


@dataclass(frozen=True)
class BenchmarkRow:
    """One implementation of one stage. Ratios are relative to `connectomap`, or the first row."""

    stage: str
    input: str
    implementation: str
    cost: Cost
    accuracy: str = ""


def measure_cost(function):
    """Call `function`; return its result and its cost, including child processes."""
    finished = threading.Event()
    samples = [_get_resident_mb()]

    def sample_memory():
        # A sample takes 3 ms of CPU time, so long runs are sampled less often.
        while not finished.wait(0.05 if len(samples) < 100 else 0.25):
            samples.append(_get_resident_mb())

    threading.Thread(target=sample_memory, daemon=True).start()
    start_time = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start_time
    finished.set()
    return result, Cost(seconds, max(*samples, _get_resident_mb()) - samples[0])


def run_command(*command):
    """Run a program and return its cost."""
    return measure_cost(lambda: subprocess.run(list(map(str, command)), check=True))[1]


def run_peer(script, *arguments):
    """Run `peers/<script>.py` in the peer environment. Its last output is its time in seconds."""
    command = list(map(str, [PEER_PYTHON, ROOT / "benchmarks/peers" / f"{script}.py", *arguments]))
    environment = os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": str(THREADS)}
    output, cost = measure_cost(
        lambda: subprocess.check_output(command, env=environment, text=True)
    )
    return replace(cost, seconds=float(output.split()[-1]))


def _get_resident_mb():
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 2**20
