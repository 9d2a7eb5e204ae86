"""Print the rows of the table in docs/speed.md: `python -m benchmarks [NAME ...]`."""

import importlib
import itertools
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

HEADER = "| Stage | Input | Program | Seconds | Ratio | Peak MB | Accuracy |\n" + "|---" * 7 + "|"
OPT_IN_BENCHMARKS = ("gpu", "large_group")  # for `make test-gpu`; slower than all others combined


def list_benchmarks():
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    excluded = ("__main__", "harness", *OPT_IN_BENCHMARKS)
    return [module.name for module in modules if not module.ispkg and module.name not in excluded]


def print_rows(name):
    with tempfile.TemporaryDirectory() as directory:
        rows = importlib.import_module(f"benchmarks.{name}").run_benchmark(Path(directory))
        for _, stage_rows in itertools.groupby(rows, lambda row: (row.stage, row.input)):
            group = list(stage_rows)
            baseline = next((row for row in group if row.implementation == "connectomap"), group[0])
            for row in group:
                seconds, peak_mb = row.cost.seconds, row.cost.peak_mb
                ratio = "" if row is baseline else f"{seconds / baseline.cost.seconds:.1f}x"
                cells = [row.stage, row.input, row.implementation, f"{seconds:.3g}", ratio]
                print("|", " | ".join([*cells, f"{peak_mb:.0f}", row.accuracy]), "|", flush=True)


def main():
    if len(sys.argv) == 2:
        print_rows(sys.argv[1])
        return
    print(HEADER, flush=True)
    for name in sys.argv[1:] or list_benchmarks():  # a new process resets the memory baseline
        subprocess.run([sys.executable, "-m", "benchmarks", name], check=True)


if __name__ == "__main__":
    main()
