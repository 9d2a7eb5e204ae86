"""Gradient tables on disk: FSL's `.bval` and `.bvec`, or MRtrix's `.b`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bids_app.diffusion.gradients import (
    MAX_UNWEIGHTED_B,
    MIN_TENSOR_DIRECTIONS,
    GradientTable,
    extract_rotation,
    find_unlabeled_b0,
)
from bids_app.errors import MissingInputError, UnusableDataError
from bids_app.imaging.volume import Series
from bids_app.io.files import require_file, write_atomically
from bids_app.io.images import open_series
from bids_app.io.names import parse_name
from bids_app.io.scans import DwiScan, DwiSeries

MAX_B_VALUE = 50_000  # s/mm²; beyond any human scanner, so a higher value has the wrong unit
MIN_VECTOR_LENGTH = 1e-3
REMEDY = "Convert the series again from DICOM, or correct the file."


@dataclass(frozen=True)
class DwiRun:
    """The measured volumes of a series: their indices in the image, and their gradients.

    `lengths` are the norms of the vectors as stored, and `table` is the file that contains them.
    """

    series: DwiSeries
    volumes: np.ndarray
    gradients: GradientTable
    lengths: np.ndarray
    table: Path


def check_dwi(scan: DwiScan) -> list[DwiRun]:
    """Validate the headers and gradient tables of a diffusion scan.

    Raises `UnusableDataError` if there is no b = 0 volume or too few directions for a tensor fit.

    Parameters
    ----------
    scan : DwiScan
        The series of one session.

    Returns
    -------
    list of DwiRun
        The acquired series, without scanner-derived maps.
    """
    acquired = (series for series in scan.series if not series.image.is_derived)
    runs = [run for run in map(read_run, acquired) if len(run.volumes)]
    if not runs:
        raise UnusableDataError(
            f"{scan.series[0].image.path} contains only maps that the scanner derived. Add the "
            "acquired series, or use --ignore dwi."
        )
    gradients = GradientTable.concatenate([run.gradients for run in runs])
    tables = ", ".join(str(run.table) for run in runs)
    if gradients.dwi_mask.all():
        raise UnusableDataError(
            f"{tables}: no volume has b = 0 (at most {MAX_UNWEIGHTED_B} s/mm²), so diffusion "
            "cannot be measured. Add the series that contains the b = 0 volumes."
        )
    if not gradients.supports_tensor_fit:
        raise UnusableDataError(
            f"{tables}: {gradients.direction_count} distinct directions have b > "
            f"{MAX_UNWEIGHTED_B} s/mm², and tracking needs at least {MIN_TENSOR_DIRECTIONS} that "
            "are distributed over the sphere. Check the table and its unit, or use --ignore dwi."
        )
    return runs


def group_runs(runs: Sequence[DwiRun]) -> list[list[DwiRun]]:
    """Group the runs that have the same grid, phase encoding and echo time into acquisitions.

    The first group has a b = 0 volume, and defines the output grid. Other groups with only b = 0
    volumes serve only to estimate the field, and are omitted.
    """
    groups: dict[tuple, list[DwiRun]] = {}
    for run in sorted(runs, key=lambda run: not run.series.fieldmap):
        image = open_series(run.series.image.path)
        grid = (*image.shape, *image.voxel_to_world.round(2).flat)
        key = (*grid, *get_encoding_key(run.series), get_echo_time(run.series))
        groups.setdefault(key, []).append(run)

    def get_dwi_mask(group: list[DwiRun]) -> np.ndarray:
        return np.concatenate([run.gradients.dwi_mask for run in group])

    def get_priority(group: list[DwiRun]) -> tuple:
        dwi_mask = get_dwi_mask(group)
        return not dwi_mask.all(), dwi_mask.any(), bool(group[0].series.fieldmap), dwi_mask.sum()

    first, *others = sorted(groups.values(), key=get_priority, reverse=True)
    return [first, *(group for group in others if get_dwi_mask(group).any())]


def get_echo_time(series: DwiSeries) -> float | None:
    """Return `EchoTime` in seconds, rounded to 1 ms, or None if the sidecar has no such number."""
    seconds = series.image.metadata.get("EchoTime")
    return round(seconds, 3) if isinstance(seconds, int | float) else None


def get_encoding_key(series: DwiSeries) -> tuple[str, ...]:
    """Return a key that is equal for series with the same phase encoding, polarity first.

    Polarity is the sidecar's direction and the `dir` entity. Without either, each series that has
    a field map has a distinct key, so that its polarity can be estimated.
    """
    image = series.image
    declared = image.metadata.get("PhaseEncodingDirection"), parse_name(image.path.name).get("dir")
    polarity = declared if any(declared) or not series.fieldmap else image.path
    return str(polarity), str(image.metadata.get("TotalReadoutTime"))


def read_run(series: DwiSeries) -> DwiRun:
    """Read the gradient table of a series.

    A weighted volume with no direction is assigned b = 0 if it has the signal of one, as in some GE
    data. Otherwise it is scanner-derived and is excluded. Voxels are read only in these two cases.
    A `.b` table is preferred, since it is in world space regardless of its writer.

    Parameters
    ----------
    series : DwiSeries
        The image and its tables.

    Returns
    -------
    DwiRun
        b-values in s/mm², and unit directions in RAS+ world space.
    """
    image = open_series(series.image.path)
    if path := series.b_table:
        table = _read_table(path, 4, image.volume_count)
        bvals, vectors = table[:, 3], table[:, :3]
    elif series.bval and (path := series.bvec):
        bvals = _read_table(series.bval, 1, image.volume_count)[:, 0]
        to_world = extract_rotation if series.bvec_convention == "voxel" else compute_fsl_to_world
        vectors = _read_table(path, 3, image.volume_count) @ to_world(image.voxel_to_world).T
    else:
        raise MissingInputError(
            f"{series.image.path} has no .bval or no .bvec file. Add both to its directory."
        )
    if not np.all((bvals >= 0) & (bvals <= MAX_B_VALUE)):
        raise UnusableDataError(
            f"{series.b_table or series.bval} has b-values that are not between 0 and "
            f"{MAX_B_VALUE:,}. Specify them in s/mm²."
        )
    dwi_mask = bvals > MAX_UNWEIGHTED_B
    vectors = np.nan_to_num(vectors, posinf=0, neginf=0) * dwi_mask[:, None]
    lengths = np.linalg.norm(vectors, axis=1)
    has_direction = lengths > MIN_VECTOR_LENGTH
    if has_direction.any() and (dwi_mask & ~has_direction).any():
        dwi_mask &= ~find_unlabeled_b0(bvals * dwi_mask, has_direction, _read_mean_signals(image))
    volume_indices = np.flatnonzero(~dwi_mask | has_direction)
    directions = vectors / np.maximum(lengths, MIN_VECTOR_LENGTH)[:, None]
    gradients = GradientTable(bvals * dwi_mask, directions)
    return DwiRun(series, volume_indices, gradients[volume_indices], lengths[volume_indices], path)


def compute_fsl_to_world(voxel_to_world: np.ndarray) -> np.ndarray:
    """Return the 3 x 3 matrix that maps a `.bvec` direction to world space.

    FSL's vectors lie along the voxel axes, with the first negated where the determinant is
    positive.
    """
    axes = extract_rotation(voxel_to_world)
    return axes * [-np.sign(np.linalg.det(axes)), 1, 1]


def write_gradient_tables(
    bval: Path, bvec: Path, b_table: Path, gradients: GradientTable, voxel_to_world: np.ndarray
) -> None:
    """Write a gradient table in FSL's and MRtrix's formats.

    Parameters
    ----------
    bval, bvec, b_table : Path
        The output files: FSL's pair, and MRtrix's `.b`.
    gradients : GradientTable
        b-values in s/mm², and unit directions in RAS+ world space.
    voxel_to_world : ndarray of shape (4, 4)
        Affine of the image, whose voxel axes define the frame of `bvec`.
    """
    tables = {
        bval: gradients.bvals[None],
        bvec: (gradients.directions @ compute_fsl_to_world(voxel_to_world)).T,
        b_table: np.column_stack([gradients.directions, gradients.bvals]),
    }
    for path, table in tables.items():
        with write_atomically(path) as temporary_path:
            np.savetxt(temporary_path, table + 0.0, "%.8g")  # the sum turns -0 into 0


def _read_mean_signals(image: Series) -> np.ndarray:
    """Return each volume's mean over the foreground of the first."""
    first = image.read(0, 1)[0]
    foreground = first >= min(first.mean(), first.max())
    means = [chunk[:, foreground].mean(axis=1) for _, chunk in image.iterate_chunks()]
    return np.concatenate(means)


def _read_table(path: Path, column_count: int, volume_count: int) -> np.ndarray:
    """Read a table of shape (volume_count, column_count), transposing it if necessary."""
    text = require_file(path).read_text(encoding="utf-8-sig", errors="replace")
    rows = (line.split("#")[0].replace(",", " ").split() for line in text.splitlines())
    try:
        table = np.array([row for row in rows if row], float, ndmin=2)
    except ValueError as error:
        raise UnusableDataError(f"{path} is not a table of numbers. {REMEDY}") from error
    # A square table follows its format: FSL's by columns, MRtrix's by rows.
    for layout in (table, table.T) if path.suffix == ".b" else (table.T, table):
        if layout.shape == (volume_count, column_count):
            return layout
    raise UnusableDataError(
        f"{path} has {table.shape[0]} x {table.shape[1]} numbers, but its image has "
        f"{volume_count} volumes and needs {column_count} x {volume_count}. {REMEDY}"
    )
