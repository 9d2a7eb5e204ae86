from dataclasses import replace

import numpy as np
import pytest
import torch

from bids_app.cli import main
from bids_app.execution import cluster
from bids_app.io import model_io
from bids_app.models.bebop.estimator import BEBOP
from bids_app.settings import GroupSettings
from bids_app.workflows.group import bebop_jobs
from tests.io.cohorts import write_cohort
from tests.models.bebop.samples import make_modular_signals, make_scan


@pytest.fixture
def plugin_path(tmp_path, monkeypatch):
    """A plugin whose jobs accept `cuda`, and use the CPU. The submitting process has no GPU."""
    run_stored_job = cluster.run_stored_job

    def choose_node_device(name):
        assert name == "cuda"
        return torch.device("cpu")

    def run_on_gpu_node(path):
        with pytest.MonkeyPatch.context() as patch:
            for module in (bebop_jobs, model_io):
                patch.setattr(module, "select_device", choose_node_device)
            run_stored_job(path)

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(cluster, "run_stored_job", run_on_gpu_node)
    monkeypatch.setattr(bebop_jobs, "RUNS_PER_JOB", 5)
    (path := tmp_path / "plugin.yml").write_text("plugin: Linear")
    return path


def test_group_cuda_plugin_on_host_without_gpu_gives_local_maps(tmp_path, plugin_path):
    write_cohort(tmp_path / "input", participant_count=6, with_sc=False)
    cluster_options = ["--use-plugin", plugin_path, "--device", "cuda"]
    runs = {
        "local": ["--models", "bebop"],
        "cluster": ["--models", "bebop", *cluster_options],
        "applied": ["--apply", tmp_path / "local/group/unsupervised", *cluster_options],
    }
    maps = {}
    for name, options in runs.items():
        assert main(list(map(str, [tmp_path / "input", tmp_path / name, "group", *options]))) == 0
        paths = sorted((tmp_path / name).glob("group/*/maps/*direction_relmat.tsv"))
        maps[name] = np.array(
            [np.loadtxt(path, skiprows=1, usecols=range(1, 13)) for path in paths]
        )
    assert maps["local"].shape == (6, 12, 12)
    np.testing.assert_allclose(maps["cluster"], maps["local"], atol=1e-4)
    np.testing.assert_allclose(maps["applied"], maps["local"], atol=1e-4)
    assert not list(tmp_path.glob("*/.work/bebop-*"))


def test_fit_bebop_paper_preset_trains_in_a_job(tmp_path, plugin_path, monkeypatch):
    def build_model(*arguments, **options):
        return BEBOP(*arguments, epochs=1, **options)

    monkeypatch.setattr(bebop_jobs, "BEBOP", build_model)
    rng = np.random.default_rng(0)
    scans = [
        make_scan(make_modular_signals(rng, 100, regions=6), f"sub-{index}") for index in range(5)
    ]
    settings = GroupSettings(bids_dir=tmp_path, output_dir=tmp_path, preset="paper")
    expected = bebop_jobs.fit_bebop(scans, settings)
    model = bebop_jobs.fit_bebop(scans, replace(settings, use_plugin=plugin_path, device="cuda"))
    assert model.accuracies_ == pytest.approx(expected.accuracies_, abs=0.1)
    assert (len(model.history_), model.hyperparameters_) == (1, expected.hyperparameters_)
