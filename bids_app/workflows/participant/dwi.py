"""Workflow from a diffusion scan to an FA map and structural connectomes."""

import numpy as np
import torch
from scipy.ndimage import binary_dilation

from bids_app.atlases import Atlas
from bids_app.device import select_device
from bids_app.diffusion.acquisition import compute_valid_dwi_mask, resample_acquisitions
from bids_app.diffusion.bias import estimate_bias_field
from bids_app.diffusion.gradients import GradientTable, extract_rotation
from bids_app.diffusion.tensor import TensorFit, fit_tensors, select_tensor_volumes
from bids_app.errors import ExcludedError
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.template_fallback import TensorMaps
from bids_app.imaging.views import compute_slice_coordinates
from bids_app.imaging.volume import Volume
from bids_app.io.gradients import write_gradient_tables
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.scans import DwiScan
from bids_app.io.series import write_series
from bids_app.io.transforms import write_affine
from bids_app.qc.checks import QCStatus, StageResult
from bids_app.qc.coregistration import summarize_coregistration
from bids_app.qc.defacing import compute_defacing_mask
from bids_app.qc.diffusion import describe_bias_field
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import estimate_anatomy_from_epi
from bids_app.workflows.participant.dwi_correction import CorrectedScan, correct_scan
from bids_app.workflows.participant.tractography import compute_structural_connectomes


def process_dwi(
    scan: DwiScan,
    anatomy: Anatomy | None,
    atlases: list[Atlas],
    settings: ParticipantSettings,
    writer: DerivativeWriter,
) -> StageResult:
    """Correct a scan, fit tensors and fibers, track, and write a connectome for each atlas.

    Output images keep the scan's voxel grid; their affines map to the world space of `anatomy`.

    Parameters
    ----------
    scan : DwiScan
    anatomy : Anatomy or None
        If None, it is estimated from the mean b = 0 volume.
    atlases : list of Atlas
    settings : ParticipantSettings
    writer : DerivativeWriter

    Returns
    -------
    StageResult
    """
    device = select_device(settings.device)
    corrected = correct_scan(scan, device, anatomy, unwarp="fieldmaps" not in settings.ignore)
    result, anatomy_to_dwi = corrected.result, np.eye(4)
    shared_space = None if scan.anatomy_is_raw else scan.space
    if anatomy and not shared_space:
        coregistration = corrected.coregistration or coregister(
            corrected.reference, anatomy, device
        )
        result |= summarize_coregistration(coregistration)
        anatomy_to_dwi = coregistration.anatomy_to_reference
        write_affine(writer.register_output(OutputSuffix.DWI_TO_T1W), anatomy_to_dwi)

    def move_to_anatomy(volume: Volume) -> Volume:
        return Volume(volume.data, np.linalg.inv(anatomy_to_dwi) @ volume.voxel_to_world)

    valid_mask = _compute_valid_brain_mask(corrected, anatomy, anatomy_to_dwi, device)
    signal, gradients = resample_acquisitions(
        corrected.acquisitions, get_mask_coordinates(valid_mask, device)
    )
    corrected.acquisitions.clear()  # release the largest arrays
    mask = move_to_anatomy(valid_mask)
    gradients = gradients.rotate(extract_rotation(anatomy_to_dwi).T)
    tensors = fit_tensors(signal, gradients, device)
    fa = unmask_values(mask, tensors.fa)
    b0 = signal[:, ~gradients.dwi_mask].mean(axis=1)
    bias = estimate_bias_field(b0, tensors, mask)
    signal /= bias[:, None]
    if anatomy is None:
        maps = TensorMaps(fa, unmask_values(mask, tensors.diffusivity))
        anatomy, check = estimate_anatomy_from_epi(corrected.reference, atlases, settings, maps)
        result |= StageResult([check], steps={"epi_to_template": {}})

    images = {"epi": corrected.reference, "epi_uncorrected": corrected.distorted_reference}
    images |= dict(zip(("b0_ringing", "b0_unrung"), corrected.unringing, strict=False))
    plotted = {name: move_to_anatomy(image) for name, image in images.items() if image}
    plotted |= {"b0_biased": unmask_values(mask, b0), "b0_unbiased": unmask_values(mask, b0 / bias)}
    highest_b = int(gradients.bvals[select_tensor_volumes(gradients)].max().round(-2))
    steps = {"tensor": {"highest_b": highest_b}}
    result |= StageResult([], {}, steps, _sample_plot_data(anatomy, plotted, mask, tensors))
    result |= describe_bias_field(bias)
    if result.status is QCStatus.FAIL:
        return result
    space = "T1w" if anatomy.has_t1w else "mean b = 0 volume"
    writer.write_volume(OutputSuffix.FA, fa, {"Model": "tensor", "World": shared_space or space})
    if "preproc" in settings.save:
        label = shared_space or ("T1w" if anatomy.has_t1w else None)
        _write_preprocessed_dwi(writer, signal, gradients, mask, label)
    try:
        tracked = compute_structural_connectomes(
            signal, gradients, tensors, mask, anatomy, atlases, settings, writer
        )
    except ExcludedError as error:
        raise ExcludedError(f"{scan.series[0].image.path}: {error}") from error
    return result | tracked


def _compute_valid_brain_mask(
    corrected: CorrectedScan,
    anatomy: Anatomy | None,
    anatomy_to_dwi: np.ndarray,
    device: torch.device,
) -> Volume:
    """Return the brain voxels of the reference that have signal and are in every field of view."""
    reference = corrected.reference
    if anatomy:
        points = transform_points(
            np.linalg.inv(anatomy_to_dwi), build_world_grid(reference, device)
        )
        brain = sample_volume(anatomy.mask, points).cpu().numpy() > 0
    else:
        brain = binary_dilation(compute_epi_mask(reference).data)
    return compute_valid_dwi_mask(corrected.acquisitions, reference, brain, device)


def _write_preprocessed_dwi(
    writer: DerivativeWriter,
    signal: np.ndarray,
    gradients: GradientTable,
    mask: Volume,
    space: str | None,
) -> None:
    """Write the corrected series, its gradient tables, mask and reference, with QSIPrep's names."""
    entity, metadata = f"space-{space}_" if space else "", {"SkullStripped": True}
    path = writer.register_output(OutputSuffix.PREPROC_DWI, metadata, space_entity=entity)
    volumes = (unmask_values(mask, values).data for values in signal.T)
    write_series(path, volumes, len(gradients), mask, repetition_time=1)
    reference = unmask_values(mask, signal[:, ~gradients.dwi_mask].mean(axis=1))
    writer.write_volume(OutputSuffix.DWI_REFERENCE, reference, metadata, space_entity=entity)
    writer.write_volume(OutputSuffix.DWI_MASK, mask, {"Type": "Brain"}, space_entity=entity)
    bval, bvec, b_table = (
        writer.register_output(output, metadata, space_entity=entity)
        for output in (
            OutputSuffix.PREPROC_BVAL,
            OutputSuffix.PREPROC_BVEC,
            OutputSuffix.PREPROC_B_TABLE,
        )
    )
    write_gradient_tables(bval, bvec, b_table, gradients, mask.voxel_to_world)


def _sample_plot_data(
    anatomy: Anatomy, images: dict[str, Volume], mask: Volume, tensors: TensorFit
) -> dict[str, np.ndarray]:
    """Sample the report's slices, masked outside the brain so that no face is visible."""
    slice_points = compute_slice_coordinates(anatomy.mask)
    defacing_mask = compute_defacing_mask(anatomy.mask, slice_points).numpy()
    plot_data = {}
    for name, image in (images | {"t1w": anatomy.brain}).items():
        values = sample_volume(image, slice_points).numpy() * defacing_mask
        plot_data[name] = (values / (values.max() or 1)).astype(np.float16)
    channels = (unmask_values(mask, channel) for channel in np.abs(tensors.axes.T) * tensors.fa)
    return plot_data | {
        "tissue": sample_volume(anatomy.tissue, slice_points, "nearest").byte().numpy(),
        "colour_fa": np.stack(
            [sample_volume(channel, slice_points).half() for channel in channels], axis=-1
        ),
    }
