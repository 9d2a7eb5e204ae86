"""Acquisition timing of a BOLD run's volumes, slices, echoes and events."""

from collections.abc import Collection
from pathlib import Path
from typing import TypeGuard

import numpy as np
import pandas as pd

from bids_app.errors import InvalidDatasetError, UnusableDataError
from bids_app.io.confounds import read_confounds
from bids_app.io.images import open_series
from bids_app.io.scans import MAX_REPETITION_SECONDS, BoldRun
from bids_app.io.slices import DIRECTIONS, read_slice_dim
from bids_app.io.tables import find_column, parse_numbers, read_table

MAX_VOLUMES = 10_000  # denoising allocates an (n_volumes, n_volumes) matrix
VOLUME_TIMING_TOLERANCE = 0.01  # of the mean interval: rounding in the sidecar
MAX_EVENT_OVERRUN = 1.1  # times the run's duration: the last block may outlast the scan
IMPLAUSIBLE_EVENT_OVERRUN = 10  # times the run's duration: not even an aborted run explains it


def check_bold(run: BoldRun, ignore: Collection[str] = ()) -> None:
    """Validate a run's headers, sidecars and confounds table.

    Parameters
    ----------
    run : BoldRun
        A raw or preprocessed run.
    ignore : collection of str, optional
        The values of `--ignore`; `slicetiming` skips the validation of `SliceTiming`.
    """
    first, *others = (open_series(echo.path) for echo in run.echoes)
    path = run.echoes[0].path
    if first.volume_count > MAX_VOLUMES:
        raise UnusableDataError(
            f"{path} has {first.volume_count} volumes, which exceeds the limit of {MAX_VOLUMES}. "
            "Split the run."
        )
    for echo, series in zip(run.echoes[1:], others, strict=True):
        has_same_affine = np.allclose(series.voxel_to_world, first.voxel_to_world, atol=0.01)
        has_same_shape = series.volume_count == first.volume_count and series.shape == first.shape
        if not (has_same_shape and has_same_affine):
            raise UnusableDataError(
                f"{echo.path} and {path.name} are echoes of one run, but differ in their volumes "
                "or grid. Convert them again from DICOM."
            )
    get_repetition_time(run)
    get_echo_times(run)
    if run.space:
        read_confounds(run, first.volume_count)
        get_start_time(run)
    elif "slicetiming" not in ignore:
        get_slice_times(run)


def get_repetition_time(run: BoldRun) -> float:
    """Return the sidecar's TR in seconds. The header's is often wrong, and is never used."""
    source = run.echoes[0]
    if onsets := source.metadata.get("VolumeTiming"):
        is_numeric = isinstance(onsets, list) and len(onsets) > 1 and all(map(_is_number, onsets))
        intervals = np.diff(onsets) if is_numeric else np.zeros(1)
        interval = float(intervals.mean())
        is_regular = np.ptp(intervals) <= VOLUME_TIMING_TOLERANCE * interval
        if not (is_regular and 0 < interval <= MAX_REPETITION_SECONDS):
            raise UnusableDataError(
                f"For {source.path}, VolumeTiming does not list evenly spaced onsets in seconds. "
                "Sparse or clustered acquisitions are not supported, because temporal filtering "
                "needs a constant sampling interval. Exclude the run with --task-id or "
                "--bids-filter-file."
            )
        return interval
    return source.get_seconds("RepetitionTime", MAX_REPETITION_SECONDS)


def get_echo_times(run: BoldRun) -> list[float]:
    """Return the echo times of a multi-echo run in seconds; empty for a single echo."""
    if len(run.echoes) == 1:
        return []
    times = [echo.get_seconds("EchoTime") for echo in run.echoes]
    if len(set(times)) < len(times):
        raise InvalidDatasetError(
            f"The echoes of {run.echoes[0].path} have the EchoTime values {times}. Set a distinct "
            "EchoTime in the sidecar of each echo."
        )
    return times


def get_slice_times(run: BoldRun) -> tuple[int, np.ndarray] | None:
    """Return the slice timing of a run, or None if its sidecar has no `SliceTiming`.

    Parameters
    ----------
    run : BoldRun
        A raw run.

    Returns
    -------
    axis : int
        The voxel axis along which the slices are stacked.
    slice_times : ndarray of shape (n_slices,)
        Seconds from the start of the volume, in order of increasing voxel index.
    """
    source = run.echoes[0]
    if not (slice_times := source.metadata.get("SliceTiming")):
        return None
    shape, limit = open_series(source.path).shape, get_repetition_time(run)
    header_direction = {0: "i", 1: "j", 2: "k", None: "k"}[read_slice_dim(source.path)]
    direction = source.metadata.get("SliceEncodingDirection") or header_direction
    is_numeric = isinstance(slice_times, list) and all(map(_is_number, slice_times))
    if direction not in DIRECTIONS:
        cause = f"SliceEncodingDirection is {direction!r}, not one of {', '.join(DIRECTIONS)}"
    elif not (is_numeric and all(0 <= time <= limit for time in slice_times)):
        cause = f"SliceTiming is not a list of seconds between 0 and the TR of {limit:g} s"
    elif len(slice_times) != shape[axis := "ijk".index(direction[0])]:
        cause = (
            f"SliceTiming has {len(slice_times)} values for {shape[axis]} slices along axis "
            f"{direction} (SliceEncodingDirection, else the header's slice_dim, else k)"
        )
    else:
        return axis, np.array(slice_times[::-1] if direction.endswith("-") else slice_times, float)
    raise InvalidDatasetError(
        f"For {source.path}, {cause}. Correct the sidecar, or pass --ignore slicetiming."
    )


def get_start_time(run: BoldRun) -> float:
    """Return the time in seconds that a preprocessed run's first volume represents.

    fMRIPrep writes it as `StartTime` after slice timing correction. The default is half the TR.
    """
    source = run.echoes[0]
    start_time = source.metadata.get("StartTime", get_repetition_time(run) / 2)
    if not (_is_number(start_time) and abs(start_time) <= MAX_REPETITION_SECONDS):
        raise InvalidDatasetError(
            f"For {source.path}, StartTime is {start_time!r}. Set it in the sidecar to a number "
            f"of seconds (not milliseconds), at most {MAX_REPETITION_SECONDS}."
        )
    return float(start_time)


def read_run_events(run: BoldRun) -> pd.DataFrame | None:
    """Return a run's events, or None if it has none. Raise if their times do not fit the run."""
    if run.events is None or (events := read_events(run.events)).empty:
        return None
    run_seconds = open_series(run.echoes[0].path).volume_count * get_repetition_time(run)
    onsets, offsets = events["onset"], events["onset"] + events["duration"]
    outside = (offsets < 0) | (onsets >= run_seconds) | (offsets > MAX_EVENT_OVERRUN * run_seconds)
    if outside.mean() >= 0.5 or offsets.max() > IMPLAUSIBLE_EVENT_OVERRUN * run_seconds:
        raise InvalidDatasetError(
            f"{run.events} has events from {onsets.min():.10g} to {offsets.max():.10g} s, but the "
            f"run lasts from 0 to {run_seconds:g} s: {outside.sum()} of {len(events)} events are "
            "outside it. Specify onset and duration in seconds (not milliseconds) from the first "
            "volume, or omit --regress-task."
        )
    return events


def read_events(path: Path) -> pd.DataFrame:
    """Read `onset`, `duration` and `trial_type`; a missing duration is an impulse."""
    table = read_table(path, required=("onset", "duration"))
    type_column = find_column(table, "trial_type")
    columns = {
        "onset": parse_numbers(table["onset"], path),
        "duration": parse_numbers(table["duration"], path).fillna(0),
        "trial_type": table[type_column].fillna("event") if type_column else "event",
    }
    return pd.DataFrame(columns).dropna()


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)
