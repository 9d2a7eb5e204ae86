"""Read diffusion files into acquisitions with validated gradient tables."""

from collections.abc import Sequence

import numpy as np
import torch

from bids_app.diffusion.acquisition import Acquisition, estimate_relative_gain
from bids_app.diffusion.gradients import GradientTable
from bids_app.diffusion.validation import validate_bvals, validate_directions
from bids_app.errors import UnusableDataError
from bids_app.imaging.grids import crop_to_mask
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.volume import Volume
from bids_app.io.gradients import DwiRun, get_echo_time
from bids_app.io.images import open_series
from bids_app.io.slices import get_phase_axis, infer_slice_axis
from bids_app.qc.checks import QCCheck
from bids_app.qc.diffusion import TABLE_CORRECTED, TABLE_UNCONFIRMED, check_gradient_table

MARGIN_MM = 20  # around the brain, for motion and distortion
REMEDY = "Convert the series again from DICOM, or use --ignore dwi."


def read_acquisitions(
    groups: Sequence[Sequence[DwiRun]], device: torch.device
) -> tuple[list[Acquisition], list[QCCheck]]:
    """Read each group of runs, crop it to the brain, equalize its gain and validate its tables."""
    acquisitions, checks = [], []
    for runs in groups:
        reference_run = min(runs, key=lambda run: run.gradients.bvals.min())
        data, mask = _read_cropped_runs(runs, _compute_brain_mask(reference_run))
        run_arrays = np.split(data, np.cumsum([len(run.volumes) for run in runs])[:-1])
        signals = [
            run_data[:, ::2, ::2, ::2][:, mask.data[::2, ::2, ::2]] for run_data in run_arrays
        ]
        reference_signal = next(
            signal for run, signal in zip(runs, signals, strict=True) if run is reference_run
        )
        tables = []
        for run, run_data, signal in zip(runs, run_arrays, signals, strict=True):
            run_data *= estimate_relative_gain(
                reference_signal, reference_run.gradients, signal, run.gradients
            )
            table, table_checks = _validate_table(run, run_data, mask, signal.mean(axis=1), device)
            tables.append(table)
            checks += table_checks
        acquisition = Acquisition(
            data,
            mask,
            GradientTable.concatenate(tables),
            motion=np.tile(np.eye(4), (len(data), 1, 1)),
            phase_axis=get_phase_axis(runs[0].series.image),
            slice_axis=infer_slice_axis(runs[0].series.image),
            echo_seconds=get_echo_time(runs[0].series),
        )
        acquisitions.append(acquisition)
    reasons = {check.name: check.reason for check in checks}
    if TABLE_CORRECTED in reasons and TABLE_UNCONFIRMED in reasons:
        raise UnusableDataError(
            f"In {groups[0][0].table.parent}, one table is wrong and another may be too. "
            f"{reasons[TABLE_CORRECTED]} {reasons[TABLE_UNCONFIRMED]} {REMEDY}"
        )
    return acquisitions, checks


def _compute_brain_mask(run: DwiRun) -> Volume:
    path, volume = run.series.image.path, int(run.volumes[run.gradients.bvals.argmin()])
    image = open_series(path)
    b0 = Volume(image.read(volume, volume + 1)[0], image.voxel_to_world)
    try:
        return compute_epi_mask(b0)
    except UnusableDataError as error:
        raise UnusableDataError(f"{path}: {error} {REMEDY}") from error


def _read_cropped_runs(runs: Sequence[DwiRun], brain: Volume) -> tuple[np.ndarray, Volume]:
    """Return the (volumes, x, y, z) data of `runs` and the mask `brain`, cropped to the brain."""
    mask = crop_to_mask(brain, brain.data, MARGIN_MM)
    corner = np.linalg.solve(brain.voxel_to_world, mask.voxel_to_world[:, 3]).round().astype(int)
    bounding_box = tuple(
        slice(start, start + size) for start, size in zip(corner[:3], mask.data.shape, strict=True)
    )
    volume_count, offset = sum(len(run.volumes) for run in runs), 0
    data = np.empty((volume_count, *mask.data.shape), np.float32)
    for run in runs:
        for chunk_slice, chunk in open_series(run.series.image.path).iterate_chunks():
            selected = chunk[:, *bounding_box][
                np.isin(range(chunk_slice.start, chunk_slice.stop), run.volumes)
            ]
            data[offset : offset + len(selected)] = selected
            offset += len(selected)
    return data, mask


def _validate_table(
    run: DwiRun, data: np.ndarray, mask: Volume, mean_signals: np.ndarray, device: torch.device
) -> tuple[GradientTable, list[QCCheck]]:
    try:
        gradients = validate_bvals(run.gradients, run.lengths, mean_signals)
        if not gradients.dwi_mask.any():
            return gradients, []
        gradients, coherence = validate_directions(data, mask, gradients, device)
    except UnusableDataError as error:
        raise UnusableDataError(
            f"The gradient table {run.table} does not fit {run.series.image.path.name}. {error} "
            f"{REMEDY}"
        ) from error
    return gradients, [check_gradient_table(coherence, run.table.name)]
