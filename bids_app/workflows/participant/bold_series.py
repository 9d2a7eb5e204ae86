"""Write the 4D images of `--save` in template space, each from a single interpolation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage
from torch import Tensor

from bids_app.atlases import load_template
from bids_app.functional.time_series import VoxelTimeSeries, compute_valid_voxel_mask
from bids_app.imaging.grids import get_mask_coordinates, resample_to_voxel_size, unmask_values
from bids_app.imaging.sampling import sample_volume, transform_points
from bids_app.imaging.volume import CHUNK_VOXELS, Volume
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.scans import BoldRun
from bids_app.io.series import write_series
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.bold_denoising import DenoisedRun

BRAIN_MARGIN_MM = 8.0  # so that later smoothing does not mix zeros into the cortex
TIMING_KEYS = ("TaskName", "RepetitionTime", "DummyScans", "NoiseVolumes")


@dataclass(frozen=True)
class TemplateVoxels:
    """The voxels of a template `mask`, as (n, 3) `points` of the anatomy.

    `fov_mask` selects those inside the field of view of every retained volume.
    """

    mask: Volume
    points: Tensor
    fov_mask: np.ndarray


def write_denoised_series(
    denoised: DenoisedRun,
    settings: ParticipantSettings,
    metadata: dict[str, Any],
    writer: DerivativeWriter,
) -> None:
    """Write the denoised run in percent signal change. Censored volumes are NaN in the brain."""
    model = denoised.model
    voxels = _map_template_voxels(_load_brain_mask(denoised, settings.template), denoised)
    values = denoised.aligned.resample(voxels.points, settings.smoothing)
    valid_voxel_mask = compute_valid_voxel_mask(values, voxels.fov_mask)
    values[:, ~valid_voxel_mask] = 1  # a constant is 0 in percent signal change
    rows = iter(
        VoxelTimeSeries.from_array(values).compute_percent_change(model.operator, overwrite=True)
    )
    censored_row = np.where(valid_voxel_mask, np.nan, 0)
    volumes = (
        unmask_values(voxels.mask, next(rows) if is_retained else censored_row).data
        for is_retained in model.sample_mask
    )
    metadata = metadata | {"Units": "percent signal change", "SkullStripped": True}
    path = writer.register_output(OutputSuffix.CLEAN_BOLD, metadata, space=settings.template)
    write_series(path, volumes, len(model.sample_mask), voxels.mask, model.band.repetition_time)


def write_preprocessed_series(
    run: BoldRun,
    denoised: DenoisedRun,
    space: str,
    metadata: dict[str, Any],
    writer: DerivativeWriter,
) -> None:
    """Write the corrected run, its brain mask and its reference, under fMRIPrep's names.

    The series is neither smoothed nor denoised, and has one volume for each row of the confounds
    table. It is resampled and written in chunks.
    """
    aligned, repetition_time = denoised.aligned, denoised.model.band.repetition_time
    brain = _load_brain_mask(denoised, space)
    distances_mm = ndimage.distance_transform_edt(~brain.data, brain.voxel_mm)
    voxels = _map_template_voxels(brain.with_data(distances_mm <= BRAIN_MARGIN_MM), denoised)
    reference_points = transform_points(aligned.anatomy_to_reference, voxels.points)
    reference_values = sample_volume(aligned.reference, reference_points).cpu().numpy()
    reference = unmask_values(voxels.mask, reference_values * voxels.fov_mask)
    writer.write_volume(OutputSuffix.PREPROC_BOLD_REFERENCE, reference, space=space)
    mask = brain.with_data(brain.data & (reference.data > 0))
    writer.write_volume(OutputSuffix.PREPROC_BOLD_MASK, mask, {"Type": "Brain"}, space=space)

    metadata = {key: metadata[key] for key in TIMING_KEYS if key in metadata} | {
        "SkullStripped": True,
        "SliceTimingCorrected": "slice_timing" in aligned.result.steps
        or bool(run.space and run.echoes[0].metadata.get("SliceTimingCorrected")),
        "StartTime": aligned.start_time + aligned.dummy_scans * repetition_time,
    }
    chunks = aligned.iterate_resampled(voxels.points, 1 + CHUNK_VOXELS // len(voxels.points))
    volumes = (
        unmask_values(voxels.mask, row * voxels.fov_mask).data for chunk in chunks for row in chunk
    )
    path = writer.register_output(OutputSuffix.PREPROC_BOLD, metadata, space=space)
    write_series(path, volumes, len(aligned.motion), brain, repetition_time)


def _load_brain_mask(denoised: DenoisedRun, space: str) -> Volume:
    """Return the template's brain mask, at about the run's smallest voxel dimension."""
    template = load_template(space)
    voxel_mm = round(float(denoised.aligned.reference.voxel_mm.min()), 1)
    fraction = resample_to_voxel_size(template.with_data(template.data > 0), voxel_mm)
    return fraction.with_data(fraction.data > 0.5)


def _map_template_voxels(mask: Volume, denoised: DenoisedRun) -> TemplateVoxels:
    aligned = denoised.aligned
    points = aligned.anatomy.normalization.map_from_template(
        get_mask_coordinates(mask, denoised.points.device)
    )
    fov_mask = aligned.build_resampler(points).compute_fov_mask(
        aligned.reference.data.shape, denoised.model.sample_mask
    )
    return TemplateVoxels(mask, points, fov_mask)
