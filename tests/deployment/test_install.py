import sys
import tomllib

import pytest

from bids_app.demo.scanner import Protocol
from bids_app.demo.study import simulate_study
from tests.commands import run_command
from tests.conftest import ROOT
from tests.io.cohorts import write_cohort

pytestmark = pytest.mark.install

IMPORT_EVERY_MODULE = """
import importlib, pkgutil, bids_app
from templateflow import TemplateFlowClient
from templateflow.conf.cache import CacheConfig
for module in pkgutil.walk_packages(bids_app.__path__, "bids_app."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_outside_checkout_runs_demo(tmp_path, source):
    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    bin_directory, package = tmp_path / "venv" / "bin", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_command(bin_directory / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, package)
        package = next(tmp_path.glob("*.whl"))
    run_command(bin_directory / "pip", "install", "--constraint", ROOT / "constraints.txt", package)
    stdout = run_command(bin_directory / "connectomap-demo", "demo", cwd=tmp_path).stdout
    assert "report.html" in stdout
    assert any(tmp_path.glob("demo/**/group/*/report.html"))


def test_install_lowest_declared_versions_runs_both_levels(tmp_path):
    """Every direct dependency is at its lower bound, except torch.

    PyPI has older releases of torch for Linux only as CUDA builds of several GB.
    """
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [name.replace(">=", "==") for name in dependencies if not name.startswith("torch>=")]
    pinned = (ROOT / "constraints.txt").read_text().splitlines()
    lowest += [line for line in pinned if line.startswith("torch==")]
    bin_directory = tmp_path / "venv" / "bin"
    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    run_command(bin_directory / "pip", "install", "--no-compile", f"git+{ROOT.as_uri()}", *lowest)
    run_command(bin_directory / "python", "-c", IMPORT_EVERY_MODULE, cwd=tmp_path)

    simulate_study(tmp_path / "bids", 1, Protocol(volumes=100))
    write_cohort(tmp_path / "cohort", participant_count=12)
    for arguments in (
        "bids out participant --streamlines 20000 --save bold tractogram",
        "cohort out-group group --target group --folds 2 --repeats 1 --permutations 20 --tune 1",
    ):
        run_command(bin_directory / "connectomap", *arguments.split(), cwd=tmp_path)
    assert "Structural connectome" in (tmp_path / "out/sub-01.html").read_text()
    assert (tmp_path / "out-group/group/group/report.html").exists()
