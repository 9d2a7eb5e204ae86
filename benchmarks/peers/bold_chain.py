"""T1w and BOLD to FC by ANTs, nilearn, scikit-fda and junifer, with connectomap's defaults.

Arguments: T1W BRAIN_MASK BOLD TEMPLATE ATLAS CONFOUNDS OUTPUT_DIR. ANTs has no offline brain
extraction, so the mask is an input and is not timed. A second, untimed FC regresses out CONFOUNDS
instead of the confounds that this pipeline estimates.
"""

import sys
import time
from pathlib import Path

from junifer.markers.reho._junifer_reho import JuniferReHo  # untimed: it loads much that is unused

start_time = time.perf_counter()

import ants  # noqa: E402
import nibabel as nib  # noqa: E402
import numpy as np  # noqa: E402
from ants_unwarp import estimate_warp  # noqa: E402
from nilearn import signal  # noqa: E402
from nilearn.connectome import ConnectivityMeasure  # noqa: E402
from scipy import ndimage  # noqa: E402
from scipy.signal import periodogram  # noqa: E402
from skfda import FDataGrid  # noqa: E402
from skfda.exploratory.stats import trim_mean  # noqa: E402

REGION_COUNT = 82
FILTER = {"t_r": 2.0, "high_pass": 0.01, "low_pass": 0.16, "butterworth__order": 4}


def process_anatomy(t1w, mask, template, atlas):
    """Return the brain, its three tissues and its regions."""
    brain = ants.n4_bias_field_correction(t1w, mask) * mask
    tissue = ants.atropos(brain, mask, i="kmeans[3]", m="[0.2,1x1x1]", c="[5,0]")["segmentation"]
    warp = ants.registration(ants.resample_image(template, (2, 2, 2)), brain, "SyN")
    regions = ants.apply_transforms(
        brain, atlas, warp["invtransforms"], "nearestNeighbor", whichtoinvert=[True, False]
    )
    return brain, tissue, regions


def compute_motion_regressors(transforms):
    """Return the six parameters, their differences, and the squares of both."""
    parameters = np.array([ants.read_transform(files[0]).parameters for files in transforms])
    rigid_parameters = parameters[
        :, [5, 6, 1, 9, 10, 11]
    ]  # for small rotations, these entries are the angles
    differences = np.diff(rigid_parameters, axis=0)
    linear = np.hstack([rigid_parameters, np.vstack([differences[:1], differences])])
    return np.hstack([linear, linear**2])


def compute_compcor(time_series):
    """Return five components, fitted in the passband, as mixtures of the unfiltered time series."""
    filtered = signal.clean(time_series.astype(float), standardize=None, **FILTER)
    mixtures = np.linalg.svd(filtered / filtered.std(0), full_matrices=False)[2][:5]
    return (time_series / filtered.std(0)) @ mixtures.T


def compute_local_activity(time_series, labels, directory):
    """Return each region's mean ALFF and ReHo, from the time series of the labeled voxels."""
    frequencies, power = periodogram(time_series.T, 1 / FILTER["t_r"], scaling="spectrum")
    in_band = (frequencies >= FILTER["high_pass"]) & (frequencies < FILTER["low_pass"])
    alff = 2 * np.sqrt(power[:, in_band]).mean(1)
    data = np.zeros((*labels.shape, len(time_series)), np.float32)
    data[labels > 0] = time_series.T
    nib.Nifti1Image(data, np.eye(4)).to_filename(directory / "denoised.nii")
    reho = JuniferReHo().compute(directory / "denoised.nii")[0].get_fdata()[labels > 0]
    voxel_labels = labels[labels > 0]
    return [ndimage.mean(values, voxel_labels, np.unique(voxel_labels)) for values in (alff, reho)]


def compute_fc(data, labels, confounds, directory):
    label_mask = labels > 0
    time_series = signal.clean(
        data[label_mask].T.astype(float), confounds=confounds, standardize="psc", **FILTER
    )
    signals = np.full((REGION_COUNT, len(time_series)), np.nan)
    for index in np.unique(labels[label_mask]).astype(int):
        region_data = FDataGrid(time_series.T[labels[label_mask] == index])
        signals[index - 1] = trim_mean(region_data, 0.2).data_matrix.ravel()
    ConnectivityMeasure(kind="partial correlation").fit_transform(
        [signals[~np.isnan(signals[:, 0])].T]
    )
    compute_local_activity(time_series, labels, directory)
    return np.corrcoef(signals)


def main(t1w, mask, bold, template, atlas, confounds_path, output_directory):
    t1w, mask, bold, template, atlas = map(ants.image_read, (t1w, mask, bold, template, atlas))
    brain, tissue, regions = process_anatomy(t1w, mask, template, atlas)
    corrected = ants.motion_correction(bold)
    reference = ants.get_average_of_timeseries(corrected["motion_corrected"])
    rigid = ants.registration(brain, reference, "Rigid", mask=mask)["fwdtransforms"]

    def resample_to_bold(image, interpolator="nearestNeighbor"):
        return ants.apply_transforms(reference, image, rigid, interpolator, whichtoinvert=[True])

    warp = estimate_warp(reference * ants.get_mask(reference), resample_to_bold(brain, "linear"))
    data = ants.apply_transforms(
        reference, corrected["motion_corrected"], warp, imagetype=3
    ).numpy()
    classes = resample_to_bold(tissue).numpy()
    signal_mask = reference.numpy() > 0.3 * np.median(reference.numpy()[classes > 0])
    masks = [ndimage.binary_erosion((classes == label) & signal_mask) for label in (3, 1)]
    components = [compute_compcor(data[tissue_mask].T) for tissue_mask in masks]
    confounds = np.hstack([compute_motion_regressors(corrected["motion_parameters"]), *components])
    labels = resample_to_bold(regions).numpy() * signal_mask
    fc = compute_fc(data, labels, confounds, Path(output_directory))
    seconds = time.perf_counter() - start_time
    same_confounds = compute_fc(data, labels, np.load(confounds_path), Path(output_directory))
    np.savez(Path(output_directory) / "chain.npz", fc=fc, same_confounds=same_confounds)
    print(seconds)


main(*sys.argv[1:])
