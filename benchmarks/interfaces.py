"""The same run through the command, the Python API and the container, each in a new process.

The container is run, by Apptainer, if `CONNECTOMAP_IMAGE` names it: `build/connectomap.sif`.
"""

import os
import sys

import numpy as np
import pandas as pd

from benchmarks.harness import COMMAND, DATA, THREADS, BenchmarkRow, run_command
from benchmarks.large_group import write_cohort

IMAGE = os.environ.get("CONNECTOMAP_IMAGE")
ENTRY_POINT = "/opt/connectomap/bin/connectomap"
PARTICIPANT_COUNT, REGION_COUNT = 60, 82
SCRIPT = """
from pathlib import Path
from bids_app.cli import run
from bids_app.settings import {settings_class}
run({settings_class}(bids_dir=Path({bids!r}), output_dir=Path({out!r}), **{options!r}))
"""


def build_arguments(bids_directory, output_directory, level, options):
    return [
        bids_directory,
        output_directory,
        level,
        *(f"--{name}={value}" for name, value in options.items()),
    ]


def build_cli_command(*arguments):
    return [COMMAND, *build_arguments(*arguments)]


def build_python_command(bids_directory, output_directory, level, options):
    settings_class = f"{level.title()}Settings"
    script = SCRIPT.format(
        settings_class=settings_class,
        bids=str(bids_directory),
        out=str(output_directory),
        options=options,
    )
    return [sys.executable, "-c", script]


def build_container_command(bids_directory, output_directory, *arguments):
    options = [
        "--no-privs",
        "--cleanenv",
        f"--bind={bids_directory}:/mnt:ro,{output_directory}:/srv",
    ]
    return [
        "apptainer",
        "exec",
        *options,
        IMAGE,
        ENTRY_POINT,
        *build_arguments("/mnt", "/srv", *arguments),
    ]


def compare_interfaces(stage, bids_directory, directory, level, options, table_pattern):
    """Yield a row per interface, comparing the values of the table matching `table_pattern`."""
    interfaces = {"the command": build_cli_command, "the Python API": build_python_command}
    interfaces |= {"the container": build_container_command} if IMAGE else {}
    options, tables = options | {"nprocs": THREADS, "device": "cpu"}, []
    for name, build_command in interfaces.items():
        output_directory = directory / f"{level}-{len(tables)}"
        output_directory.mkdir()
        cost = run_command(*build_command(bids_directory, output_directory, level, options))
        tables.append(
            pd.read_csv(next(output_directory.rglob(table_pattern)), sep="\t").select_dtypes(
                "number"
            )
        )
        difference = np.nanmax(np.abs(tables[-1] - tables[0]))
        yield BenchmarkRow(
            *stage, name, cost, f"within {difference:.1g} of the command" if tables[1:] else ""
        )


def run_benchmark(directory):
    study, cohort = DATA / "images/bids/studyforrest", directory / "cohort"
    stage = ("Each interface: a participant", "studyforrest")
    yield from compare_interfaces(stage, study, directory, "participant", {}, "*_relmat.tsv")
    write_cohort(cohort, PARTICIPANT_COUNT, REGION_COUNT)
    stage = (
        "Each interface: an analysis",
        f"{PARTICIPANT_COUNT} participants, {REGION_COUNT} regions",
    )
    options = {"target": "diagnosis", "folds": 2}
    yield from compare_interfaces(stage, cohort, directory, "group", options, "predictions.tsv")
