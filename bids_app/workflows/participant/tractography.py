"""Fit fibers to corrected diffusion signals, track streamlines, and write the connectomes."""

import numpy as np
import torch

from bids_app.atlases import Atlas
from bids_app.device import select_device
from bids_app.diffusion.connectome import SEARCH_RADIUS_MM, ConnectomeAccumulator
from bids_app.diffusion.fibers import estimate_response, fit_fibers, get_max_fiber_count
from bids_app.diffusion.gradients import GradientTable
from bids_app.diffusion.propagation import MAX_ANGLE_DEGREES, STEP_MM, TrackingField, TrackingTissue
from bids_app.diffusion.stopping_map import SEED_FA, build_stopping_map, build_uniform_tissue_map
from bids_app.diffusion.tensor import TensorFit
from bids_app.diffusion.tracking import (
    build_tracking_field,
    iterate_streamline_batches,
    sample_streamlines,
)
from bids_app.diffusion.weighting import WeightFit, compute_fiber_densities, fit_streamline_weights
from bids_app.errors import ExcludedError
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.views import compute_slice_coordinates
from bids_app.imaging.volume import Volume
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.tractograms import write_streamline_weights, write_tractogram
from bids_app.qc.checks import StageResult
from bids_app.qc.coverage import check_coverage
from bids_app.qc.diffusion import check_fiber_model, check_tracking, describe_weights
from bids_app.settings import ParticipantSettings

# Constant, so that counts are comparable between participants and between atlases.
DEFAULT_STREAMLINES = 8_000_000
PLOT_STREAMLINE_COUNT, PLOT_POINT_COUNT = 1500, 20
MEASURE_DESCRIPTIONS = {
    OutputSuffix.SC_COUNT: "Streamlines that end in both regions.",
    OutputSuffix.SC_DENSITY: "The count over the two regions' mean volume, in 1/mm^3.",
    OutputSuffix.SC_LENGTH: "Mean length of those streamlines in mm; 0 where there is none.",
    OutputSuffix.SC_WEIGHT: "Sum of their weights: the cross-section of their fibers, in mm^2.",
    OutputSuffix.SC_FA: "Mean of their mean FA; 0 where there is none.",
}


def compute_structural_connectomes(
    signal: np.ndarray,
    gradients: GradientTable,
    tensors: TensorFit,
    mask: Volume,
    anatomy: Anatomy,
    atlases: list[Atlas],
    settings: ParticipantSettings,
    writer: DerivativeWriter,
) -> StageResult:
    """Track streamlines, weight them, and write the matrices of each atlas.

    Parameters
    ----------
    signal : ndarray of shape (voxels, volumes)
        Signal of the voxels in `mask`, corrected for the bias field too.
    gradients : GradientTable
    tensors : TensorFit
    mask : Volume
        Brain mask, in the world space of `anatomy`.
    anatomy : Anatomy
    atlases : list of Atlas
    settings : ParticipantSettings
    writer : DerivativeWriter

    Returns
    -------
    StageResult
    """
    fit = _fit_field(signal, gradients, tensors, mask, anatomy, settings)
    field = fit.field
    seed_count, thread_count = settings.streamlines or DEFAULT_STREAMLINES, torch.get_num_threads()
    connectomes = [
        ConnectomeAccumulator(anatomy.regions[atlas.name], atlas.indices) for atlas in atlases
    ]
    for streamlines in iterate_streamline_batches(field, seed_count, thread_count):
        for connectome in connectomes:
            connectome.add_streamlines(streamlines)
    if not connectomes[0].counts.any():
        raise ExcludedError("no streamline joins two regions. Check the images and their table.")
    if "tractogram" in settings.save:
        _write_streamlines(writer, field, seed_count, thread_count)

    is_in_fov = sample_volume(mask, get_mask_coordinates(anatomy.mask), "nearest").numpy()
    fov_mask = unmask_values(anatomy.mask, is_in_fov).data
    coverage_checks = []
    for atlas, connectome in zip(atlases, connectomes, strict=True):
        coverage_mask = connectome.compute_coverage(fov_mask) >= settings.min_coverage
        _write_matrices(writer, atlas, connectome, coverage_mask, seed_count)
        coverage_checks.append(check_coverage(atlas.name, atlas.names, coverage_mask))
    fiber_count = get_max_fiber_count(gradients)
    metrics = {
        "mean_fa": float(tensors.fa[tensors.fa >= SEED_FA].mean()),
        "coverage": float(is_in_fov.mean()),
        "connecting_share": float(connectomes[0].counts.sum() / 2 / seed_count),
        "repeatability": connectomes[0].repeatability,
        "directions": gradients.direction_count,
        "fibres": fiber_count,
    }
    steps: dict[str, dict] = {
        "fibres": {"most": fiber_count, "shells": len(gradients[gradients.dwi_mask].shells)},
        "tracking": {
            "seeds": seed_count,
            "seed_fa": SEED_FA,
            "tissue_classes": anatomy.has_t1w,
            "step_mm": STEP_MM,
            "max_angle_degrees": MAX_ANGLE_DEGREES,
        },
        "structural_connectome": {
            "reach_mm": SEARCH_RADIUS_MM,
            "min_coverage": settings.min_coverage,
        },
    }
    checks = [
        check_fiber_model(gradients),
        *coverage_checks,
        check_tracking(
            metrics["connecting_share"], [connectome.repeatability for connectome in connectomes]
        ),
    ]
    plotted = sample_streamlines(field, seed_count, PLOT_STREAMLINE_COUNT, PLOT_POINT_COUNT)
    plot_data = {"streamlines": plotted.astype(np.float16)} | _sample_densities(fit, mask, anatomy)
    return StageResult(checks, metrics, steps, plot_data) | describe_weights(fit)


def _fit_field(
    signal: np.ndarray,
    gradients: GradientTable,
    tensors: TensorFit,
    mask: Volume,
    anatomy: Anatomy,
    settings: ParticipantSettings,
) -> WeightFit:
    response = estimate_response(signal, gradients, tensors)
    fibers = fit_fibers(signal, gradients, response, select_device(settings.device))
    seed_mask = (tensors.fa >= SEED_FA) & fibers.fractions.any(axis=1)
    if not seed_mask.any():
        raise ExcludedError(f"no voxel has an FA of {SEED_FA}. Check the images and b-values.")
    # Without a T1w, the segmentation is too coarse for a stopping criterion, so only FA is used.
    tissue = anatomy.tissue if anatomy.has_t1w else build_uniform_tissue_map(anatomy.mask)
    stopping_map = build_stopping_map(tissue, mask, tensors.fa, fibers)
    field = build_tracking_field(
        mask, fibers, seed_mask, stopping_map, settings.random_seed, tensors.fa
    )
    labels = sample_volume(stopping_map, get_mask_coordinates(mask), "nearest").numpy()
    densities = compute_fiber_densities(
        fibers, signal[:, ~gradients.dwi_mask].mean(axis=1), tensors
    )
    densities[labels != TrackingTissue.WHITE] = 0
    return fit_streamline_weights(field, mask, densities, torch.get_num_threads())


def _sample_densities(fit: WeightFit, mask: Volume, anatomy: Anatomy) -> dict[str, np.ndarray]:
    points = compute_slice_coordinates(anatomy.mask)
    densities = {"unweighted": fit.unweighted_densities, "weighted": fit.weighted_densities}
    return {
        f"density_{name}": sample_volume(unmask_values(mask, values.sum(axis=1)), points)
        .half()
        .numpy()
        for name, values in densities.items()
    }


def _write_streamlines(
    writer: DerivativeWriter, field: TrackingField, seed_count: int, thread_count: int
) -> None:
    """Track the same streamlines again for each file, so that none is held in memory."""
    metadata = {"Seeds": seed_count}
    batches = iterate_streamline_batches(field, seed_count, thread_count, keep_points=True)
    write_tractogram(
        writer.register_output(OutputSuffix.TRACTOGRAM, metadata),
        (batch.points for batch in batches),
    )
    write_streamline_weights(
        writer.register_output(OutputSuffix.STREAMLINE_WEIGHTS, metadata | {"Units": "mm^2"}),
        (batch.weights for batch in iterate_streamline_batches(field, seed_count, thread_count)),
    )


def _write_matrices(
    writer: DerivativeWriter,
    atlas: Atlas,
    connectome: ConnectomeAccumulator,
    coverage_mask: np.ndarray,
    seed_count: int,
) -> None:
    matrices = (
        connectome.counts,
        connectome.density,
        connectome.mean_length,
        connectome.weights,
        connectome.mean_fa,
    )
    for (output, description), matrix in zip(MEASURE_DESCRIPTIONS.items(), matrices, strict=True):
        masked = np.where(coverage_mask[:, None] & coverage_mask, matrix, np.nan)
        metadata = {"Description": description, "Seeds": seed_count}
        writer.write_matrix(output, masked, atlas.names, metadata, atlas=atlas.name)
