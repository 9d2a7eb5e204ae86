"""Consistency of a group analysis: one version of each run, all processed identically."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from bids_app.errors import UnusableDataError, UsageError
from bids_app.io.connectomes.runs import SC_MEASURES, RunFiles, StageRunKey
from bids_app.io.description import PIPELINE_NAME
from bids_app.settings import get_option_flag

SURFACE_SPACES = ("fsLR", "fsaverage", "fsnative")  # prefixes of `RunFiles.grid`
COMPARABLE_OPTIONS = ("save", "random_seed")  # options that leave connectomes comparable

log = logging.getLogger(__name__)


def select_run_versions(runs: list[RunFiles]) -> list[RunFiles]:
    """Select for each run the version that most runs have; ties favor connectomap's outputs."""
    counts = Counter((run.stage, run.pipeline, run.method, run.grid) for run in runs)

    def get_priority(run: RunFiles) -> tuple:
        measure = list(SC_MEASURES).index(run.measure) if run.stage == "dwi" else 0
        count = counts[run.stage, run.pipeline, run.method, run.grid]
        is_signals_only, is_external = "matrix" not in run.paths, run.pipeline != PIPELINE_NAME
        return is_signals_only, -count, is_external, measure, run.method, run.grid

    selected: dict[StageRunKey, RunFiles] = {}
    for run in sorted(runs, key=get_priority):
        selected.setdefault(run.key, run)
    versions = Counter(run.name for run in runs if run.stage == "func")
    if ambiguous_names := [name for name, count in versions.items() if count > 1]:
        log.warning(
            "%d runs have FC in several versions, of which one is read, such as %s. Choose "
            "another by its desc or space in --bids-filter-file.",
            len(ambiguous_names),
            selected["func", ambiguous_names[0]].path.name,
        )
    return [selected[key] for key in sorted(selected)]


def require_single_task(runs: list[RunFiles], task_id: tuple[str, ...]) -> None:
    """Raise `UsageError` if there is FC of several tasks and `task_id` is empty."""
    tasks = sorted({run.entities.get("task", "") for run in runs if run.stage == "func"})
    if len(tasks) > 1 and not task_id:
        raise UsageError(
            f"There is FC of the tasks {', '.join(tasks)}. Choose one with --task-id, or specify "
            "several to average them."
        )


def get_shared_methods(runs: list[RunFiles]) -> dict[str, dict[str, Any]]:
    """Return each stage's settings. Raise on any difference, which a model could learn."""
    run_methods = [(run, _get_run_methods(run)) for run in runs]
    require_same_settings((run, methods | _get_sampling(run)) for run, methods in run_methods)
    _warn_about_missing_t1w(runs)
    return {run.stage: methods for run, methods in run_methods}


def require_same_settings(run_settings: Iterable[tuple[RunFiles, dict[str, Any]]]) -> None:
    """Raise `UnusableDataError` if a setting has several values among the runs of a stage."""
    runs_by_value: dict[tuple, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for run, settings in run_settings:
        for name, value in settings.items():
            runs_by_value[run.stage, name][json.dumps(value)].append(run.name)
    differences = [
        f"{name} is "
        + " but ".join(f"{v} in {len(r)} {stage} runs such as {r[0]}" for v, r in values.items())
        for (stage, name), values in runs_by_value.items()
        if len(values) > 1
    ]
    if differences:
        raise UnusableDataError(
            f"The runs were processed with different settings: {'; '.join(differences)}. "
            "Reprocess them with the same settings, or exclude some with --exclude or "
            "--participant-label."
        )


def is_without_t1w(run: RunFiles) -> bool:
    """Return whether connectomap registered a run directly to the template."""
    return run.record is not None and "epi_to_template" in run.record.result.steps


def _warn_about_missing_t1w(runs: list[RunFiles]) -> None:
    names = [run.name for run in runs if is_without_t1w(run)]
    if 0 < len(names) < len(runs):
        log.warning(
            "%d runs, such as %s, were registered without a T1w, unlike the rest. With a target, "
            "--adjust auto adjusts for this.",
            *(len(names), names[0]),
        )


def _get_sampling(run: RunFiles) -> dict[str, str]:
    return {"the sampling": "surface" if run.grid.startswith(SURFACE_SPACES) else "volume"}


def _get_run_methods(run: RunFiles) -> dict[str, Any]:
    methods = {"pipeline": run.pipeline, "desc" if run.stage == "func" else "measure": run.method}
    if (record := run.record) is None:
        return methods
    options = {
        get_option_flag(name): value
        for name, value in record.settings.items()
        if name not in COMPARABLE_OPTIONS
    }
    is_preprocessed = any(step.startswith("preprocessed_") for step in record.result.steps)
    options["the input"] = "preprocessed" if is_preprocessed else "raw"
    options["the algorithm version"] = record.algorithm_versions
    return methods | options | {"the atlas's hash": record.atlas_keys.get(run.atlas)}
