"""Several participants through the command, with two cores and with one."""

import os

from benchmarks.harness import COMMAND, DATA, BenchmarkRow, run_command

STUDY, PARTICIPANT = DATA / "images/bids/studyforrest", "sub-02"
PARTICIPANT_COUNT = 16


def link_study(directory, participant_count):
    """Create a dataset in which every participant links to the same real scans."""
    for path in filter(os.path.isfile, STUDY.rglob("*")):
        name = path.relative_to(STUDY).as_posix()
        for link_name in {
            name.replace(PARTICIPANT, f"sub-{index:02}") for index in range(participant_count)
        }:
            (directory / link_name).parent.mkdir(parents=True, exist_ok=True)
            (directory / link_name).symlink_to(path.resolve())


def run_benchmark(directory):
    link_study(directory / "bids", PARTICIPANT_COUNT)
    cores = sorted(os.sched_getaffinity(0))
    for name, count in (("two cores", 2), ("one core", 1)):
        pinned = ["taskset", "--cpu-list", ",".join(map(str, cores[:count])), COMMAND]
        cost = run_command(
            *pinned, directory / "bids", directory / name, "participant", "--device=cpu"
        )
        yield BenchmarkRow(
            "Many participants", f"studyforrest, {PARTICIPANT_COUNT} times", name, cost
        )
