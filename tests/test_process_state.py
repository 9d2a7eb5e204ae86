import sys

from tests.commands import run_command
from tests.io.cohorts import write_cohort

SCRIPT = """
import logging, os
from pathlib import Path
import numpy, threadpoolctl
from bids_app.cli import run
from bids_app.settings import GroupSettings

def get_state():
    loggers = [logging.getLogger(name) for name in (None, "bids_app")]
    threads = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
    return dict(os.environ), [(logger.level, logger.handlers[:]) for logger in loggers], threads

expected = get_state()
run(GroupSettings(bids_dir=Path("input"), output_dir=Path("out"), nprocs=3, dry_run=True))
assert get_state() == expected
import torch
print(torch.get_num_threads())
"""


def test_run_restores_environment_logging_and_thread_limits(tmp_path):
    write_cohort(tmp_path / "input", participant_count=4, with_sc=False)
    assert run_command(sys.executable, "-c", SCRIPT, cwd=tmp_path).stdout.splitlines()[-1] == "1"
