import os
import socket
import subprocess
import time

import pytest

from tests.commands import BIN, assert_same_results, build_command, run_command
from tests.conftest import ROOT

pytestmark = pytest.mark.cluster

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES
"""


def wait_until(condition, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Start a one-node Slurm on loopback, and return the environment of its clients."""
    directory = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().split(".")[0]
    (directory / "slurm.conf").write_text(CONFIGURATION.format(host=host, directory=directory))
    (directory / "munge.key").write_bytes(os.urandom(128))
    environment = os.environ | {"SLURM_CONF": str(directory / "slurm.conf")}
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
    munge = ["munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files]
    daemons = [subprocess.Popen(munge)]
    try:
        wait_until((directory / "munge.socket").exists, 10)
        daemons += [
            subprocess.Popen([name, "-D"], env=environment) for name in ("slurmctld", "slurmd")
        ]
        wait_until(lambda: "idle" in run_command("sinfo", env=environment, check=False).stdout, 60)
        yield environment
        run_command("scancel", "--partition=all", env=environment)
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def count_completed_jobs(slurm):
    return run_command("squeue", "--noheader", "--states=COMPLETED", env=slurm).stdout.count("\n")


def test_slurm_plugin_matches_local_run(slurm, study, reference_outputs, group_options, tmp_path):
    plugin = ["--use-plugin", ROOT / "examples" / "slurm.yml"]
    run_command(*build_command(study, tmp_path, "participant", *plugin), env=slurm)
    assert count_completed_jobs(slurm) == 4
    run_command(*build_command(study, tmp_path, "group", *group_options, *plugin), env=slurm)
    assert count_completed_jobs(slurm) >= 4 + 2
    assert_same_results(tmp_path, reference_outputs)


def test_slurm_job_array_matches_local_run(
    slurm, study, reference_outputs, group_options, tmp_path
):
    # As many threads as the local run's workers had, since rounding varies with them.
    environment = slurm | {"CONNECTOMAP": f"{BIN / 'connectomap'} --omp-nthreads 1"}
    script = ROOT / "examples" / "slurm-array.sh"
    run_command(script, study, tmp_path / "out", *group_options, env=environment, cwd=tmp_path)
    wait_until(lambda: not run_command("squeue", "--noheader", env=slurm).stdout, 900)
    assert_same_results(tmp_path / "out", reference_outputs)
