import joblib
import pytest

from bids_app import resources
from bids_app.cli import main
from bids_app.errors import UsageError, to_user_error
from bids_app.execution.plugins import resolve_local_plugin
from bids_app.settings import Settings
from tests.io.cohorts import write_cohort

MB = 2**20


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, limits):
        for name, text in (limits | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    return write_files


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/memory.max": 300 * MB, "job/step/memory.max": "max"}),
        ("0::/job/step", {"memory.max": 900 * MB, "job/step/memory.max": 300 * MB}),
        ("5:memory:/job/step\n4:cpu:/other", {"memory/job/memory.limit_in_bytes": 300 * MB}),
        ("5:memory:/docker/not-mounted", {"memory/memory.limit_in_bytes": 300 * MB}),
    ],
)
def test_get_memory_limit_mb_nested_cgroups_returns_smallest(write_cgroups, membership, limits):
    write_cgroups(membership, limits)
    assert resources.get_memory_limit_mb() == 300


def test_get_cpu_limit_nested_cgroup_returns_its_quota(write_cgroups, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 128)
    write_cgroups("0::/job/step", {"job/cpu.max": "300000 100000", "cpu.max": "max 100000"})
    assert resources.get_cpu_limit() == 3


@pytest.mark.parametrize(
    ("variable", "value"), [("SLURM_GPUS_ON_NODE", "2"), ("SLURM_JOB_GPUS", "0,3")]
)
def test_get_memory_limit_mb_per_gpu_scales_with_gpu_count(monkeypatch, variable, value):
    monkeypatch.setenv("SLURM_MEM_PER_GPU", "150")
    monkeypatch.setenv(variable, value)
    assert resources.get_memory_limit_mb() == 300


def test_resolve_local_plugin_options_override_plugin_limits(tmp_path):
    path = tmp_path / "plugin.yml"
    paths = {"bids_dir": tmp_path, "output_dir": tmp_path, "use_plugin": path}
    path.write_text("plugin: MultiProc\nplugin_args: {n_procs: 8, memory_gb: 1.5}")
    resolved = resolve_local_plugin(Settings(**paths))
    assert (resolved.nprocs, resolved.mem, resolved.use_plugin) == (8, 1536, None)
    assert resolve_local_plugin(Settings(**paths, mem=700)).mem == 700
    path.write_text("plugin: MultiProc\nplugin_args: {memory_gb: 8G}")
    with pytest.raises(UsageError, match="memory_gb is '8G'"):
        resolve_local_plugin(Settings(**paths))


@pytest.mark.parametrize(
    ("constant", "expected"),
    [
        ("io.connectomes.reading.MIN_MATRIX_COPIES", "4 connectomes of 12 regions"),
        ("workflows.group.plan.BEBOP_BYTES_PER_EDGE", "BEBOP needs"),
    ],
)
def test_group_memory_guard_respects_mem(tmp_path, monkeypatch, capsys, constant, expected):
    write_cohort(tmp_path / "input", participant_count=4, with_sc=False)
    monkeypatch.setattr(f"bids_app.{constant}", 100_000)
    arguments = [str(tmp_path / "input"), str(tmp_path / "out"), "group", "--models", "bebop"]
    assert main([*arguments, "--dry-run"]) == 0
    assert main([*arguments, "--dry-run", "--mem", "10"]) == 65
    assert expected in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_scripted", [False, True])
def test_to_user_error_failed_torch_allocation_reports_out_of_memory(is_scripted):
    import torch

    def allocate(size: int):
        return torch.empty(size)

    with pytest.raises(RuntimeError) as raised:
        (torch.jit.script(allocate) if is_scripted else allocate)(2**58)
    message = str(to_user_error(raised.value))
    assert message.startswith("Out of memory")
    assert "\n" not in message


def test_to_user_error_cuda_allocation_suggests_cpu():
    error = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert "--device cpu" in str(to_user_error(error))
