import shutil

import pytest

from bids_app.demo.study import simulate_study
from tests.commands import build_command, run_command


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    simulate_study(directory, people=4)
    for participant in ("sub-02", "sub-03", "sub-04"):  # tracking is the slowest stage
        shutil.rmtree(directory / participant / "dwi")
    return directory


@pytest.fixture(scope="session")
def group_options():
    return ["--target", "group", "--folds", "2", "--permutations", "20", "--omp-nthreads", "1"]


@pytest.fixture(scope="session")
def reference_outputs(study, group_options, tmp_path_factory):
    """The results of both levels, from an uninterrupted local run."""
    directory = tmp_path_factory.mktemp("reference")
    run_command(*build_command(study, directory, "participant", "--nprocs", 2))
    run_command(*build_command(study, directory, "group", *group_options))
    return directory
