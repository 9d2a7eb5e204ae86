"""The anatomical stage: tissues and regions from a T1w, or from the template without one."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bids_app.atlases import Atlas, load_atlas, load_template
from bids_app.atlases.atlas import load_reference_segmentation
from bids_app.atlases.priors import PRIORS_PATH, load_priors
from bids_app.atlases.spaces import (
    map_labels_to_nuclei,
    map_labels_to_structures,
    register_templates,
)
from bids_app.device import select_device
from bids_app.errors import UnusableDataError
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import MARGIN_MM, crop_to_mask, reorient_to_ras, resample_mask
from bids_app.imaging.lesion import is_implausible_lesion, register_lesion
from bids_app.imaging.parcellation import fit_atlases
from bids_app.imaging.registration.metrics import compute_registration_metrics
from bids_app.imaging.registration.normalization import register_linear, register_nonlinear
from bids_app.imaging.segmentation.masks import compute_brain_volume_ml, compute_t1w_mask
from bids_app.imaging.segmentation.nuclei import segment_nuclei
from bids_app.imaging.t1w import normalize_t1w
from bids_app.imaging.template_fallback import (
    DIFFUSION_LEVELS,
    TensorMaps,
    apply_dwi_segmentation,
    build_fallback_anatomy,
    segment_template,
    synthesize_t1w_contrast,
)
from bids_app.imaging.volume import Volume
from bids_app.io.anatomy import read_anatomy, write_anatomy
from bids_app.io.images import read_volume
from bids_app.io.names import get_suffix
from bids_app.io.outputs import DerivativeWriter
from bids_app.io.scans import AnatScan
from bids_app.qc.anatomy import check_regions, compute_metrics, extract_plot_data
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.qc.normalization import (
    T1W_AFFINE_THRESHOLDS,
    T1W_NONLINEAR_THRESHOLDS,
    check_epi_registration,
    check_registration,
)
from bids_app.qc.nuclei import check_nuclei, compute_nucleus_metrics, extract_nucleus_plot_data
from bids_app.settings import ParticipantSettings

MIN_BRAIN_ML, MAX_BRAIN_ML = 300, 4000  # well outside the range of children and adults


def process_anatomy(
    scan: AnatScan,
    atlases: list[Atlas],
    settings: ParticipantSettings,
    writer: DerivativeWriter,
    priors_path: Path = PRIORS_PATH,
) -> StageResult:
    """Skull-strip, segment and normalize a T1w, and fit each atlas to its gray matter.

    Parameters
    ----------
    scan : AnatScan
        The T1w, with its optional brain and lesion masks.
    atlases : list of Atlas
        Atlases in the space of `settings.template`.
    settings : ParticipantSettings
        Participant-level options.
    writer : DerivativeWriter
        Writes the outputs, unless the registration check fails.
    priors_path : Path
        Shape priors. Cross-validation passes priors that were built without this T1w.

    Returns
    -------
    StageResult
    """
    device, template = select_device(settings.device), load_template(settings.template)
    nonlinear = settings.registration == "nonlinear"
    original = read_volume(scan.t1w.path)
    head, mask = _extract_brain(scan.t1w.path, original, scan.brain_mask, device)
    lesion = _read_lesion(scan.lesion, scan.lesion_t1w, head, mask, device) if scan.lesion else None
    anatomy = normalize_t1w(head, mask, template, nonlinear=nonlinear, lesion=lesion, device=device)

    similarity = compute_registration_metrics(
        anatomy.brain, template, anatomy.normalization, lesion
    )
    thresholds = T1W_NONLINEAR_THRESHOLDS if nonlinear else T1W_AFFINE_THRESHOLDS
    checks = [check_registration(similarity, thresholds)]
    anatomy, nucleus_result = _fit_t1w_regions(anatomy, atlases, settings, priors_path)
    if checks[0].status != QCStatus.FAIL:
        region_tables = {atlas.name: (atlas.indices, atlas.names) for atlas in atlases}
        checks.append(check_regions(anatomy, region_tables))
        write_anatomy(writer, anatomy, original, template, settings.template)

    metrics, steps = compute_metrics(anatomy, similarity), _list_steps(scan, atlases, settings)
    result = StageResult(checks, metrics, steps, extract_plot_data(head, anatomy, template))
    return result if result.status == QCStatus.FAIL else result | nucleus_result


def load_anatomy(
    writer: DerivativeWriter, atlases: list[Atlas], settings: ParticipantSettings
) -> Anatomy:
    """Read the outputs of `process_anatomy`."""
    return read_anatomy(writer, [atlas.name for atlas in atlases], settings.template)


def estimate_anatomy_from_epi(
    reference: Volume,
    atlases: list[Atlas],
    settings: ParticipantSettings,
    tensor_maps: TensorMaps | None = None,
) -> tuple[Anatomy, QCCheck]:
    """Register the template to an echo-planar volume, as a substitute for a missing T1w.

    Parameters
    ----------
    reference : Volume
        BOLD or b = 0 volume.
    atlases : list of Atlas
        Atlases in the space of `settings.template`.
    settings : ParticipantSettings
        Participant-level options.
    tensor_maps : TensorMaps, optional
        Only these provide the contrast for a warp and for native tissue segmentation.

    Returns
    -------
    anatomy : Anatomy
        In the world coordinates of `reference`.
    check : QCCheck
        The registration check.
    """
    device = select_device(settings.device)
    template = build_template_anatomy(settings.template, atlases, settings)
    brain = synthesize_t1w_contrast(reference, tensor_maps)
    nonlinear = tensor_maps is not None and settings.registration == "nonlinear"
    normalization = register_linear(brain, template.brain, device=device)
    if nonlinear:
        normalization = register_nonlinear(
            brain, template.brain, normalization, None, DIFFUSION_LEVELS, device
        )
    similarity = compute_registration_metrics(brain, template.brain, normalization)

    anatomy = build_fallback_anatomy(template, normalization, device)
    if tensor_maps is not None:
        structures = _load_structures(settings.template, settings)
        fitted = fit_atlases(apply_dwi_segmentation(anatomy, brain), structures, atlases, device)
        anatomy = replace(fitted, brain=anatomy.brain)
    return anatomy, check_epi_registration(similarity, nonlinear=nonlinear)


def build_template_anatomy(
    space: str, atlases: list[Atlas], settings: ParticipantSettings
) -> Anatomy:
    """Return the anatomy of data in the template `space`, without region fitting."""
    cache_directory = settings.work_directory / "atlases"
    labels = {
        atlas.name: load_atlas(atlas.source, space, cache_directory).labels for atlas in atlases
    }
    normalization = register_templates(space, settings.template, cache_directory)
    structures = _load_structures(space, settings)
    return segment_template(load_template(space), structures, labels, normalization)


def _fit_t1w_regions(
    anatomy: Anatomy, atlases: list[Atlas], settings: ParticipantSettings, priors_path: Path
) -> tuple[Anatomy, StageResult]:
    """Segment the nuclei and fit the atlases. The result has the QC of the nuclei."""
    device, cache_directory = select_device(settings.device), settings.work_directory / "atlases"
    priors = load_priors(settings.template, cache_directory, priors_path)
    nuclei = segment_nuclei(anatomy, priors.nuclei, device)
    structures = map_labels_to_structures(priors.consensus)
    anatomy = fit_atlases(
        anatomy, structures, list(map(priors.refine_atlas, atlases)), device, nuclei
    )

    nonlinear = settings.registration == "nonlinear"
    reference = load_reference_segmentation(settings.template, cache_directory)
    return anatomy, StageResult(
        [check_nuclei(nuclei, nonlinear=nonlinear)],
        compute_nucleus_metrics(nuclei),
        steps={"nucleus_segmentation": {"local_warp": nonlinear}},
        plot_data=extract_nucleus_plot_data(anatomy, nuclei, map_labels_to_nuclei(reference)),
    )


def _load_structures(space: str, settings: ParticipantSettings) -> Volume:
    segmentation = load_reference_segmentation(space, settings.work_directory / "atlases")
    return map_labels_to_structures(segmentation)


def _extract_brain(
    path: Path, t1w: Volume, mask_path: Path | None, device: torch.device
) -> tuple[Volume, Volume]:
    """Return the T1w and its brain mask, reoriented to RAS and cropped to the brain."""
    head = reorient_to_ras(t1w)
    if mask_path:
        mask = resample_mask(read_volume(mask_path), head)
    else:
        mask = compute_t1w_mask(head, device)
    brain_ml = compute_brain_volume_ml(head, mask)
    if not MIN_BRAIN_ML < brain_ml < MAX_BRAIN_ML:
        raise UnusableDataError(
            f"No brain was found in {path}: the mask volume is {brain_ml:.0f} ml, expected "
            f"{MIN_BRAIN_ML} to {MAX_BRAIN_ML}. Check that the image has T1-weighted contrast, "
            "covers the whole head, and has its voxel size in millimeters."
        )
    return crop_to_mask(head, mask.data, MARGIN_MM), crop_to_mask(mask, mask.data, MARGIN_MM)


def _read_lesion(
    path: Path, raw_t1w_path: Path | None, head: Volume, mask: Volume, device: torch.device
) -> Volume:
    """Read a lesion mask onto the grid of `head`, which another pipeline may have realigned."""
    lesion = read_volume(path)
    if raw_t1w_path:
        source = _extract_brain(raw_t1w_path, read_volume(raw_t1w_path), None, device)
        lesion = register_lesion(lesion, source, (head, mask), device)
    resampled = resample_mask(lesion, mask)
    if is_implausible_lesion(lesion, resampled, mask):
        raise UnusableDataError(
            f"{path} covers most of the brain, or lies mostly outside it. A lesion mask is 1 in "
            "the lesion and 0 elsewhere, in the space of the T1w."
        )
    return resampled


def _list_steps(
    scan: AnatScan, atlases: list[Atlas], settings: ParticipantSettings
) -> dict[str, dict[str, Any]]:
    """Return the executed steps and their parameters, for the methods text."""
    return {
        "brain_extraction": {
            "method": "given" if scan.brain_mask else "deepbet",
            "suffix": get_suffix(scan.t1w.path.name),
        },
        "tissue_segmentation": {},
        "normalisation": {
            "template": settings.template,
            "registration": settings.registration,
            "lesion_mask": scan.lesion is not None,
        },
        "region_fitting": {
            "atlases": [atlas.name for atlas in atlases],
            "consensus": any(atlas.name == "DK82" for atlas in atlases),
        },
    }
