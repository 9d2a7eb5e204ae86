"""Reading of the selected runs' connectomes, signals and quality metrics."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.errors import UnusableDataError
from bids_app.evaluation.sessions import Connectome, correlate_time_series
from bids_app.io.connectomes import matrices
from bids_app.io.connectomes.cifti import CIFTI_EXTENSIONS
from bids_app.io.connectomes.consistency import is_without_t1w, require_same_settings
from bids_app.io.connectomes.conventions import (
    compare_with_signals,
    convert_to_fc,
    convert_to_sc,
    find_fisher_z,
)
from bids_app.io.connectomes.matrices import LabeledArray
from bids_app.io.connectomes.regions import (
    REGION_COLUMNS,
    align_regions,
    get_cifti_labels,
    read_atlas_table,
    resolve_region_table,
)
from bids_app.io.connectomes.runs import RunFiles
from bids_app.io.connectomes.selection import RunSelection
from bids_app.io.connectomes.sidecars import find_associated_files, read_column, read_metadata
from bids_app.io.inheritance import clear_directory_cache
from bids_app.io.names import parse_ids
from bids_app.io.scans import MAX_REPETITION_SECONDS, ImageFile
from bids_app.models.scans import Run
from bids_app.progress import iterate_with_progress
from bids_app.resources import get_memory_limit_mb

MIN_MATRIX_COPIES = 2  # every matrix is held, and copied once more when they are stacked
QC_TABLE_ENDINGS = ("_desc-linc_qc.tsv", "_qc.csv")  # XCP-D's

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _LoadedRun:
    """One run as stored. `seconds` is the repetition time; NaN if unknown or sampling is uneven."""

    files: RunFiles
    matrix: LabeledArray
    signals: LabeledArray | None
    seconds: float
    metrics: dict[str, float]
    denoising: dict[str, Any]
    is_nearer_to_z: bool | None = None


def read_connectomes(
    selection: RunSelection,
    regions: pd.DataFrame | None = None,
    memory_mb: int | None = None,
    *,
    keep_signals: bool = True,
) -> tuple[list[Connectome], pd.DataFrame]:
    """Read the selected runs and align them to one list of regions.

    Parameters
    ----------
    selection : RunSelection
        The result of `select_runs`.
    regions : DataFrame, optional
        The region table to align to; by default, inferred from the files and the atlas table.
    memory_mb : int, optional
        Memory limit; by default, that of the machine or the allocation.
    keep_signals : bool
        Whether to retain the time series, which can take more memory than the matrices.

    Returns
    -------
    connectomes : list of Connectome
        One per run, with FC as Pearson's r and SC as symmetric weights.
    regions : DataFrame
        One row per region, with `REGION_COLUMNS`.
    """
    if not selection.runs:
        return [], pd.DataFrame(columns=REGION_COLUMNS)
    clear_directory_cache()
    first_run = _read_run(selection.runs[0], selection.roots)
    _require_memory(first_run.matrix, len(selection.runs), memory_mb)
    atlas_table = read_atlas_table(selection.roots, selection.atlas)
    cifti_labels = get_cifti_labels(atlas_table)
    runs = [
        _process_signals(
            _rename_cifti_parcels(_read_run(run, selection.roots), cifti_labels), keep_signals
        )
        for run in iterate_with_progress(selection.runs, "Reading connectomes")
    ]
    require_same_settings((run.files, run.denoising) for run in runs)
    functional = [run for run in runs if run.files.stage == "func"]
    structural = [run for run in runs if run.files.stage == "dwi"]
    if regions is None:
        files = [run.matrix for run in functional + structural]
        regions = resolve_region_table(files, atlas_table)
    regions = regions.reindex(columns=REGION_COLUMNS)

    is_fisher_z = find_fisher_z([(run.matrix, run.is_nearer_to_z) for run in functional])
    for run, is_z in zip(functional, is_fisher_z, strict=True):
        run.matrix.values[:] = convert_to_fc(run.matrix, is_z)
    for run in structural:
        run.matrix.values[:] = convert_to_sc(run.matrix)
    if is_fisher_z.any():
        log.warning("%d runs have FC as Fisher's z, which is converted to r.", is_fisher_z.sum())
    if untimed_count := sum(run.signals is not None and np.isnan(run.seconds) for run in runs):
        log.warning(
            "%d runs have time series that are not used, since no file specifies their "
            "repetition time or which volumes were removed.",
            untimed_count,
        )
    names = tuple(regions["name"])
    return [_align_connectome(run, names) for run in runs], regions


def _require_memory(first: LabeledArray, count: int, memory_mb: int | None) -> None:
    """Raise before reading the cohort if `count` matrices like `first` exceed the memory limit."""
    required_mb = MIN_MATRIX_COPIES * count * first.values.nbytes / 2**20
    if required_mb > (limit_mb := get_memory_limit_mb(memory_mb)):
        raise UnusableDataError(
            f"{count:,} connectomes of {len(first.names):,} regions, such as {first.path}, need "
            f"at least {required_mb / 1024:.1f} GB of memory, and the limit is "
            f"{limit_mb / 1024:.1f} GB. Increase --mem or the allocation, use a coarser atlas, or "
            "select fewer scans."
        )


def _read_run(run: RunFiles, roots: list[Path]) -> _LoadedRun:
    paths = find_associated_files(run, roots)
    metadata = read_metadata(paths)
    signals = _read_signals(run, metadata, paths)
    seconds = _get_repetition_time(run, metadata, signals)
    if run.record:
        metrics = run.record.result.metrics
    else:
        metrics = _read_quality_metrics(metadata, paths, signals, seconds)
    if metadata.get("NumberOfVolumesDiscardedByMotionScrubbing") and signals:
        # giga_connectome removes scrubbed volumes, so the rest are not evenly spaced.
        seconds = seconds if _get_censored_mask(signals).any() else np.nan
    matrix = _read_matrix(run, signals)
    return _LoadedRun(run, matrix, signals, seconds, metrics, _get_denoising(metadata))


def _get_denoising(metadata: Mapping) -> dict[str, Any]:
    """Return XCP-D's confound strategy, which its file names omit: a name, or a configuration."""
    strategy = metadata.get("NuisanceParameters")
    strategy = strategy.get("name") if isinstance(strategy, dict) else strategy
    return {"NuisanceParameters": strategy} if strategy else {}


def _rename_cifti_parcels(run: _LoadedRun, cifti_labels: dict[str, str]) -> _LoadedRun:
    """Rename CIFTI parcels to the names in XCP-D's TSV files, which have the same order."""
    arrays = [run.matrix, run.signals] if run.signals else [run.matrix]
    tables = [array for array in arrays if not array.path.name.endswith(CIFTI_EXTENSIONS)]
    if len(tables) == len(arrays):
        return run

    def rename_parcels(array: LabeledArray) -> LabeledArray:
        if set(array.names) <= cifti_labels.keys():
            return replace(array, names=tuple(cifti_labels[name] for name in array.names))
        names = tables[0].names if tables else array.names
        is_renamed = len(names) == len(array.names) and set(names) != set(array.names)
        return replace(array, names=names) if is_renamed else array

    signals = rename_parcels(run.signals) if run.signals else None
    return replace(run, matrix=rename_parcels(run.matrix), signals=signals)


def _process_signals(run: _LoadedRun, keep_signals: bool) -> _LoadedRun:
    """Compare the matrix with the signals, and then release them unless `keep_signals`."""
    is_nearer_to_z = compare_with_signals(run.matrix, run.signals)
    return replace(
        run, is_nearer_to_z=is_nearer_to_z, signals=run.signals if keep_signals else None
    )


def _align_connectome(run: _LoadedRun, names: tuple[str, ...]) -> Connectome:
    name, signals = run.files.name, None
    if run.signals and run.seconds > 0:
        signals = Run(align_regions(run.signals, names, square=False).values, run.seconds, name)
    matrix = align_regions(run.matrix, names, square=True).values
    stage, without_t1w = run.files.stage, is_without_t1w(run.files)
    return Connectome(stage, name, *parse_ids(name), matrix, signals, run.metrics, without_t1w)


def _read_matrix(run: RunFiles, signals: LabeledArray | None) -> LabeledArray:
    if signals and "matrix" not in run.paths:
        return replace(signals, values=correlate_time_series(signals.values).astype(np.float32))
    if run.path.suffix == ".mat":
        return matrices.read_mat_connectome(run.path, run.atlas, run.measure)
    return matrices.read_matrix(run.path)


def _read_signals(
    run: RunFiles, metadata: Mapping, associated_paths: list[Path]
) -> LabeledArray | None:
    """Read the signals that the FC came from, with XCP-D's censored volumes as NaN."""
    path = run.paths.get("trimmedmean") if metadata.get("Signal") != "mean" else None
    if not (path := path or run.paths.get("mean")):
        return None
    signals = matrices.read_signals(path)
    outliers = read_column(associated_paths, "_outliers.tsv", "denoising", "framewise_displacement")
    if outliers is None:
        return signals
    sample_mask, values = outliers == 0, signals.values
    if len(values) not in (len(sample_mask), sample_mask.sum()):
        raise UnusableDataError(
            f"{path} has {len(values)} volumes, but its _outliers.tsv lists {len(sample_mask)} "
            f"and retains {sample_mask.sum()}. Run XCP-D again, or exclude the scan with "
            "--exclude."
        )
    retained_values = values[sample_mask] if len(values) == len(sample_mask) else values
    censored_values = np.full((len(sample_mask), values.shape[1]), np.nan, np.float32)
    censored_values[sample_mask] = retained_values
    return replace(signals, values=censored_values)


def _get_censored_mask(signals: LabeledArray) -> np.ndarray:
    return np.isnan(signals.values).all(1)


def _get_repetition_time(run: RunFiles, metadata: Mapping, signals: LabeledArray | None) -> float:
    repetition_time = metadata.get("RepetitionTime")
    frequency = metadata.get("SamplingFrequency")
    if repetition_time is None and isinstance(frequency, int | float) and frequency > 0:
        repetition_time = 1 / frequency
    if repetition_time is None and signals:
        repetition_time = signals.repetition_time
    if repetition_time is None:
        return np.nan
    source = ImageFile(run.path, {"RepetitionTime": repetition_time})
    return source.get_seconds("RepetitionTime", MAX_REPETITION_SECONDS)


def _read_quality_metrics(
    metadata: Mapping, associated_paths: list[Path], signals: LabeledArray | None, seconds: float
) -> dict[str, float]:
    """Return the mean framewise displacement and retained duration of another pipeline's run."""
    motion = metadata.get("MeanFramewiseDisplacement")
    if motion is None:
        motion = read_column(associated_paths, QC_TABLE_ENDINGS, "mean_fd", "meanFD")
    if motion is None:
        motion = read_column(associated_paths, "_motion.tsv", "framewise_displacement")
    minutes = metadata.get("Minutes")
    if signals and seconds > 0:
        minutes = (~_get_censored_mask(signals)).sum() * seconds / 60
    return {"mean_fd": _compute_finite_mean(motion), "minutes": _compute_finite_mean(minutes)}


def _compute_finite_mean(values: Any) -> float:
    """Return the mean of the numeric entries of `values`; NaN if there are none."""
    numbers = pd.to_numeric(np.ravel(values), errors="coerce").astype(float)
    return float(np.nanmean(numbers)) if np.isfinite(numbers).any() else np.nan
