"""Brain masks, for T1-weighted and for echo-planar images."""

import numpy as np
import torch
from scipy import ndimage

from bids_app.errors import UnusableDataError
from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.grids import compute_volume_ml, reorient_to_ras, restore_grid
from bids_app.imaging.volume import Volume

EPI_BIAS_SIGMA_MM = 25.0  # spatial scale of the receive bias field
EPI_OPENING_MM = 6.0  # exceeds the thickness of the scalp and of the connections to the eyes
EPI_THRESHOLD = 0.5  # fraction of the local brain intensity


def compute_t1w_mask(head: Volume, device: torch.device | str = "cpu") -> Volume:
    """Compute the brain mask of a T1w with deepbet.

    Parameters
    ----------
    head : Volume
        T1w, with or without skull.
    device : torch.device or str
        Compute device.

    Returns
    -------
    Volume
        Boolean mask on the grid of `head`; empty if no brain is detected.
    """
    from deepbet.bet import BrainExtraction

    reoriented = reorient_to_ras(head)
    network = BrainExtraction(no_gpu=torch.device(device).type == "cpu")
    try:
        probability = network.run_model(np.array(reoriented.data, np.float32, order="C"))
        mask = network.postprocess(probability > 0.5)
    except (AssertionError, ValueError):  # raised by deepbet if it detects no brain
        mask = np.zeros(reoriented.data.shape, bool)
    return restore_grid(reoriented.with_data(mask), head)


def compute_epi_mask(volume: Volume) -> Volume:
    """Compute the brain mask of an echo-planar image by local thresholding and opening.

    Parameters
    ----------
    volume : Volume
        BOLD or b = 0 volume, which may be a slab.

    Returns
    -------
    Volume
        Boolean mask on the grid of `volume`.
    """
    reoriented = reorient_to_ras(volume)
    data, voxel_mm = np.ascontiguousarray(reoriented.data, np.float32), reoriented.voxel_mm
    foreground = data > data.mean()
    if not foreground.any():
        raise UnusableDataError("The image is blank.")
    # CSF can be several times as bright as tissue, so the local intensity is a geometric mean.
    log_intensity = np.log(data, out=np.zeros_like(data), where=foreground & (data > 0))
    sums = gaussian_filter(
        torch.as_tensor(np.stack([log_intensity, foreground])), EPI_BIAS_SIGMA_MM / voxel_mm
    )
    local_intensity = torch.exp(
        (sums[0] + 1e-3 * log_intensity[foreground].mean()) / (sums[1] + 1e-3)
    ).numpy()
    signal = data > EPI_THRESHOLD * local_intensity
    eroded = ndimage.distance_transform_edt(signal, voxel_mm) > EPI_OPENING_MM
    if not eroded.any():
        raise UnusableDataError("No brain was found in the image.")
    distance_mm = ndimage.distance_transform_edt(~_select_largest_component(eroded), voxel_mm)
    mask = signal & (distance_mm <= EPI_OPENING_MM + voxel_mm.min())
    # Fill in 2D: in 3D, a dark tract can connect dark nuclei to the background.
    mask = ndimage.binary_fill_holes(mask, ndimage.generate_binary_structure(2, 1)[..., None])
    return restore_grid(reoriented.with_data(mask), volume)


def _select_largest_component(mask: np.ndarray) -> np.ndarray:
    components = ndimage.label(mask)[0]
    return components == np.bincount(components[mask]).argmax()


def compute_brain_volume_ml(head: Volume, mask: Volume) -> float:
    """Return the volume of `mask` in ml, excluding voxels at the minimum intensity of `head`."""
    return compute_volume_ml(mask.with_data(mask.data & (head.data != head.data.min())))
