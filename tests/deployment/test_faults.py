import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest

from tests.commands import (
    TIMEOUT_SECONDS,
    assert_files_complete,
    assert_same_results,
    build_command,
    run_command,
)

pytestmark = pytest.mark.faults

KILL_COUNTS = 35, 15  # at each level
MAX_KILL_DELAY_SECONDS = 9


@pytest.fixture
def build_level_commands(study, group_options):
    return lambda output_directory: [
        build_command(study, output_directory, "participant", "--nprocs", 2, "--omp-nthreads", 1),
        build_command(study, output_directory, "group", *group_options),
    ]


def assert_rerun_completes(build_level_commands, output_directory, reference_outputs):
    for command in build_level_commands(output_directory):
        run_command(*command)
    assert_same_results(output_directory, reference_outputs)


def test_rerun_after_random_kills_matches_reference(
    build_level_commands, reference_outputs, tmp_path
):
    rng = np.random.default_rng(0)
    for command, remaining_kills in zip(build_level_commands(tmp_path), KILL_COUNTS, strict=True):
        while remaining_kills:
            process = psutil.Popen(command, stderr=subprocess.DEVNULL)
            if psutil.wait_procs([process], rng.uniform(0, MAX_KILL_DELAY_SECONDS))[0]:
                assert process.returncode == 0
                # The run completed; delete some results so that there is work to interrupt.
                assert_files_complete(tmp_path)
                for pattern in (
                    ("group/*/", ".work/folds") if "group" in command else ("sub-0[23]",)
                ):
                    for directory in tmp_path.glob(pattern):
                        shutil.rmtree(directory)
                continue
            workers = process.children(recursive=True)
            process.kill()
            assert not psutil.wait_procs([process, *workers], 30)[1]
            assert_files_complete(tmp_path)
            remaining_kills -= 1
        run_command(*command)
    assert_same_results(tmp_path, reference_outputs)


def test_rerun_after_full_disk_matches_reference(build_level_commands, reference_outputs, tmp_path):
    run_command("mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", tmp_path)
    try:
        result = run_command(*build_level_commands(tmp_path)[0], check=False)
        assert result.returncode in (1, 73)
        assert "No space left" in result.stderr
        assert "Traceback" not in result.stderr
        assert_files_complete(tmp_path)
        run_command("mount", "-o", "remount,size=1g", tmp_path)
        assert_rerun_completes(build_level_commands, tmp_path, reference_outputs)
    finally:
        run_command("umount", tmp_path)


def test_participant_level_killed_worker_fails_one_participant(
    build_level_commands, reference_outputs, tmp_path
):
    process = psutil.Popen(build_level_commands(tmp_path)[0], stderr=subprocess.PIPE, text=True)
    while not any(tmp_path.glob("sub-*/log")):
        assert process.poll() is None
        time.sleep(0.1)
    max(process.children(), key=lambda child: child.memory_info().rss).kill()
    message = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert (process.returncode, "1 of 4 participants failed" in message) == (1, True)
    assert_rerun_completes(build_level_commands, tmp_path, reference_outputs)


def test_participant_level_concurrent_jobs_match_reference(
    study, build_level_commands, reference_outputs, tmp_path
):
    commands = [
        build_command(study, tmp_path, "participant", "--participant-label", f"0{digit}")
        for digit in "1234"
    ]
    jobs = [subprocess.Popen(command) for command in commands * 4]
    assert [job.wait(TIMEOUT_SECONDS) for job in jobs] == [0] * 16
    assert_files_complete(tmp_path)
    run_command(*build_level_commands(tmp_path)[1])
    assert_same_results(tmp_path, reference_outputs)
