"""Fit BEBOP and map runs: in this process, or as cluster jobs under `--use-plugin`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bids_app.device import select_device
from bids_app.execution.executor import run_jobs
from bids_app.execution.jobs import Job, raise_first_error
from bids_app.io.model_io import read_model, read_tensors, write_model, write_tensors
from bids_app.models.bebop.estimator import BEBOP, Maps
from bids_app.models.scans import Run, Scan
from bids_app.settings import GroupSettings

RUNS_PER_JOB = 200  # enough to outweigh a job's start-up time


def fit_bebop(scans: Sequence[Scan], settings: GroupSettings) -> BEBOP:
    """Return a fitted model. Only the `paper` preset trains, and so needs a job."""
    device, seed = select_device(settings.local_device), settings.random_seed
    model = BEBOP(settings.preset, settings.tune, device=device, random_state=seed)
    if not settings.use_plugin or model.preset == "default":
        return model.fit(scans)
    with _create_job_directory(settings) as directory:
        path = Path(directory, "model.safetensors")
        job = (_fit_and_write, (model, scans, settings.device, path))
        raise_first_error(run_jobs({"Training BEBOP": job}, settings, "BEBOP training", job_gb=1))
        return read_model(path, settings.local_device)


def map_runs(model: BEBOP, runs: Sequence[Run], settings: GroupSettings) -> Iterator[Maps]:
    """Yield the maps of each run, in order."""
    if not settings.use_plugin:
        yield from model.map_runs(runs)
        return
    with _create_job_directory(settings) as directory:
        model_path = Path(directory, "model.safetensors")
        write_model(model_path, model)
        jobs: dict[str, Job] = {}
        paths = []
        for start in range(0, len(runs), RUNS_PER_JOB):
            batch = runs[start : start + RUNS_PER_JOB]
            paths.append(Path(directory, f"maps-{start}.safetensors"))
            name = f"Mapping runs {start + 1} to {start + len(batch)} with BEBOP"
            jobs[name] = (_map_and_write, (model_path, batch, settings.device, paths[-1]))
        raise_first_error(run_jobs(jobs, settings, "BEBOP jobs", job_gb=1))
        for path in paths:
            yield from (Maps(*maps) for maps in read_tensors(path)["maps"])


def _create_job_directory(settings: GroupSettings) -> TemporaryDirectory:
    settings.work_directory.mkdir(parents=True, exist_ok=True)
    return TemporaryDirectory(prefix="bebop-", dir=settings.work_directory)


def _fit_and_write(model: BEBOP, scans: Sequence[Scan], device: str, path: Path) -> None:
    write_model(path, model.set_params(device=select_device(device)).fit(scans))


def _map_and_write(model_path: Path, runs: Sequence[Run], device: str, path: Path) -> None:
    write_tensors(path, {"maps": np.array(list(read_model(model_path, device).map_runs(runs)))})
