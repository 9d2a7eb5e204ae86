"""Written transforms, as nitransforms reads them."""

import nitransforms as nt
import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_app.imaging.registration.normalization import Normalization
from bids_app.imaging.volume import Volume
from bids_app.io.transforms import read_normalization, write_affine, write_normalization

RNG = np.random.default_rng(0)
AFFINE = from_matvec(Rotation.from_rotvec([0.2, 0.1, -0.3]).as_matrix() * [0.9, 1, 1.1], [5, -6, 7])
GRID = from_matvec(np.diag([-4.0, 5, 6]), [60, -70, -80])
POINTS = RNG.uniform(-25, 25, (200, 3))


def make_smooth_warp():
    noise = RNG.normal(scale=200, size=(30, 28, 26, 3)).astype(np.float32)
    return Volume(ndimage.gaussian_filter(noise, (5, 5, 5, 0)), GRID)


def test_write_affine_matches_nitransforms(tmp_path):
    write_affine(tmp_path / "xfm.txt", AFFINE)
    reference = nt.linear.load(tmp_path / "xfm.txt", fmt="itk")
    np.testing.assert_allclose(reference.map(POINTS), apply_affine(AFFINE, POINTS), atol=1e-4)


@pytest.mark.parametrize(
    "warps", [(), (make_smooth_warp(), make_smooth_warp())], ids=["affine", "warp"]
)
@pytest.mark.filterwarnings("ignore:Reference space not set")
def test_write_normalization_point_mapping_matches_nitransforms(tmp_path, warps):
    normalization, paths = Normalization(AFFINE, *warps), (tmp_path / "to.h5", tmp_path / "from.h5")
    write_normalization(*paths, normalization)
    loaded, points = read_normalization(*paths), torch.as_tensor(POINTS)
    for path, direction in zip(
        paths, (Normalization.map_from_template, Normalization.map_to_template), strict=True
    ):
        expected = direction(normalization, points)
        # nitransforms uses cubic splines, whereas ITK and connectomap are linear.
        np.testing.assert_allclose(nt.manip.load(path, fmt="h5").map(POINTS), expected, atol=0.1)
        np.testing.assert_allclose(direction(loaded, points), expected, atol=1e-4)
