"""Motion estimation from an uncompressed file, compared with niimath and ANTs.

The timed run is real and has no ground truth. Accuracy is measured on a second, untimed run, made
by applying known transforms to one real volume.
"""

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.harness import DATA, PEER_PYTHON, BenchmarkRow, measure_cost, run_command, run_peer
from bids_app.imaging.registration.motion import estimate_motion
from bids_app.imaging.volume import Volume
from bids_app.io.images import open_series

BOLD = DATA / "images/bids/studyforrest/sub-02/func/sub-02_task-oneback_bold.nii.gz"
SIMULATED_VOLUME_COUNT = 11
TO_LPS = np.diag([-1, -1, 1, 1])


def estimate_with_connectomap(path):
    def estimate():
        series = open_series(path)
        return estimate_motion(series, Volume(series.read(0, 1)[0], series.voxel_to_world))

    return measure_cost(estimate)


def estimate_with_niimath(path):
    table = path.with_suffix(".1D")
    cost = run_command(PEER_PYTHON.with_name("niimath"), path, "-moco", "-estimate", table)
    roll, pitch, yaw, superior, left, posterior = np.loadtxt(table).T
    rotations = Rotation.from_euler("zxy", np.c_[roll, pitch, yaw], degrees=True).as_matrix()
    # As in AFNI, rotations are about the grid center and the grid axes, ignoring obliquity.
    image = nib.load(path)
    axes = np.diag(np.sign(np.diag(image.affine)[:3]) * voxel_sizes(image.affine))
    to_center = from_matvec(axes, -axes @ (np.array(image.shape[:3]) - 1) / 2) @ np.linalg.inv(
        image.affine
    )
    corrections = map(from_matvec, rotations, np.c_[left, posterior, superior])
    return [
        np.linalg.inv(TO_LPS @ matrix @ TO_LPS @ to_center) @ to_center for matrix in corrections
    ], cost


def estimate_with_ants(path):
    cost = run_peer("ants_motion", path, path.with_suffix(".npy"))
    return TO_LPS @ np.load(path.with_suffix(".npy")) @ TO_LPS, cost


def write_moving_run(image, path):
    """Write a run with motion of up to 2 mm and 2 degrees and a tSNR of 50.

    Return the ground-truth transforms and the world coordinates of the head voxels.
    """
    rng, reference = np.random.default_rng(0), np.asarray(image.dataobj[..., 0], np.float32)
    to_center = from_matvec(np.eye(3), -apply_affine(image.affine, np.divide(reference.shape, 2)))
    parameters = rng.uniform(-2, 2, (SIMULATED_VOLUME_COUNT, 6))
    parameters[0] = 0
    rotations = Rotation.from_euler("xyz", parameters[:, 3:], degrees=True).as_matrix()
    ground_truth = (
        np.linalg.inv(to_center) @ list(map(from_matvec, rotations, parameters[:, :3])) @ to_center
    )
    to_reference = np.linalg.inv(ground_truth @ image.affine) @ image.affine
    data = np.stack(
        [ndimage.affine_transform(reference, matrix, mode="nearest") for matrix in to_reference], -1
    )
    data += rng.normal(0, np.median(reference[reference > reference.mean()]) / 50, data.shape)
    nib.save(nib.Nifti1Image(data, image.affine), path)
    return ground_truth, apply_affine(image.affine, np.argwhere(reference > reference.mean()))


def run_benchmark(directory):
    nib.save(nib.load(BOLD), directory / "real.nii")
    ground_truth, head_points = write_moving_run(
        nib.load(directory / "real.nii"), directory / "planted.nii"
    )
    for name, estimate in {
        "connectomap": estimate_with_connectomap,
        "niimath": estimate_with_niimath,
        "ANTs": estimate_with_ants,
    }.items():
        estimated = estimate(directory / "planted.nii")[0]
        errors = [
            apply_affine(actual, head_points) - apply_affine(expected, head_points)
            for actual, expected in zip(estimated, ground_truth, strict=True)
        ]
        accuracy = f"error {np.linalg.norm(errors[1:], axis=2).mean():.3f} mm"
        cost = estimate(directory / "real.nii")[1]
        yield BenchmarkRow("Motion correction", "studyforrest, 156 volumes", name, cost, accuracy)
