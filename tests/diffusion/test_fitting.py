"""Tensor, response and fiber estimation, on simulated voxels."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from scipy.spatial.transform import Rotation

from benchmarks.diffusion import phantom
from bids_app.diffusion import fibers as deconvolution
from bids_app.diffusion.fibers import (
    ResponseFunction,
    estimate_response,
    fit_fibers,
    get_max_fiber_count,
)
from bids_app.diffusion.gradients import GradientTable, generate_hemisphere_directions
from bids_app.diffusion.tensor import (
    compute_principal_eigenvectors,
    fit_tensors,
    select_tensor_volumes,
)

CPU = torch.device("cpu")
RESPONSE = ResponseFunction(axial=1.7, radial=0.3, stick_fraction=0)
ROTATIONS = Rotation.random(200, random_state=0).as_matrix()
FIBER_CONFIGURATIONS = {
    "one": [[1, 0, 0]],
    "60 degrees": [[1, 0, 0], [0.5, 0.75**0.5, 0]],
    "90 degrees": [[1, 0, 0], [0, 1, 0]],
    "three": np.eye(3),
}


def simulate_voxels(table, configuration, snr=40):
    """Return noisy (voxels, volumes) signals of equal fibers, and (voxels, fibers, 3) axes."""
    axes = np.array(FIBER_CONFIGURATIONS[configuration]) @ ROTATIONS
    clean = np.exp(-table.bvals / 1000 * (0.3 + 1.4 * (axes @ table.directions.T) ** 2))
    signal = phantom.TISSUE_INTENSITIES * clean.mean(axis=1).astype("f4")
    return phantom.add_rician_noise(signal, snr), axes


def compute_angular_errors(actual, axes):
    cosines = np.abs(axes @ actual.axes.mT) * (actual.fractions > 0)[:, None]
    return np.degrees(np.arccos(cosines.max(axis=2).clip(0, 1)))


@pytest.mark.parametrize("configuration", ["one", "60 degrees"])
def test_fit_tensors_noisy_voxels_match_dipy(configuration):
    from dipy.core.gradients import gradient_table
    from dipy.reconst.dti import TensorModel

    table = phantom.make_gradient_table([(1000, 30)])
    signal, _ = simulate_voxels(table, configuration, snr=20)
    expected = TensorModel(gradient_table(table.bvals, bvecs=table.directions)).fit(signal)
    actual = fit_tensors(signal, table, CPU)
    np.testing.assert_allclose(actual.fa, expected.fa, atol=2e-3)
    np.testing.assert_allclose(actual.diffusivity, 1000 * expected.md, atol=2e-3)
    assert np.abs((actual.axes * expected.evecs[..., 0]).sum(axis=1)).min() > 0.999


def test_compute_principal_eigenvectors_symmetric_matrices_match_eigh():
    matrices = torch.randn(500, 3, 3, generator=torch.Generator().manual_seed(0))
    matrices = matrices + matrices.mT
    expected = torch.linalg.eigh(matrices).eigenvectors[..., -1]
    actual = compute_principal_eigenvectors(matrices.permute(1, 2, 0))
    assert (actual * expected).sum(dim=1).abs().min() > 0.999


def test_fit_tensors_zero_constant_or_negative_signal_gives_zero_fa():
    table = phantom.make_gradient_table()
    signal = np.array([0, 7, -3], np.float32)[:, None].repeat(len(table), axis=1)
    assert fit_tensors(signal, table, CPU).fa.tolist() == [0, 0, 0]
    assert np.isfinite(fit_fibers(signal, table, RESPONSE, CPU).axes).all()


@pytest.mark.parametrize(("shells", "max_bval"), [([1000, 3000], 1000), ([2000, 3000], 2000)])
def test_select_tensor_volumes_multishell_uses_lowest_sufficient_shell(shells, max_bval):
    table = phantom.make_gradient_table([(b, 12) for b in shells])
    assert table.bvals[select_tensor_volumes(table)].max() == max_bval


def test_estimate_response_with_crossings_recovers_single_fiber():
    table = phantom.make_gradient_table([(1000, 30), (2000, 30)])
    signal = np.vstack(
        [simulate_voxels(table, name, 100)[0] for name in ("one", "one", "90 degrees")]
    )
    response = estimate_response(signal, table, fit_tensors(signal, table, CPU))
    cosines = np.linspace(0, 1, 5)
    np.testing.assert_allclose(response(2000, cosines), RESPONSE(2000, cosines), atol=0.01)


@pytest.mark.parametrize("configuration", FIBER_CONFIGURATIONS)
@pytest.mark.parametrize(
    "table",
    [
        phantom.make_gradient_table([(2000, 48)]),
        phantom.make_gradient_table([(1000, 30), (2500, 30)]),
        GradientTable(
            np.r_[0, np.linspace(500, 3500, 64)],
            phantom.make_gradient_table([(1, 64)], 1).directions,
        ),
    ],
    ids=["one shell", "two shells", "no shells"],
)
def test_fit_fibers_any_shell_scheme_recovers_orientations(table, configuration):
    signal, axes = simulate_voxels(table, configuration)
    actual = fit_fibers(signal, table, RESPONSE, CPU)
    assert compute_angular_errors(actual, axes).mean() < 5
    assert np.mean((actual.fractions > 0).sum(axis=1) == axes.shape[1]) > 0.95
    assert actual.fractions.sum(axis=1).mean() == pytest.approx(1, abs=0.1)


def test_solve_non_negative_many_iterations_matches_scipy_nnls(monkeypatch):
    monkeypatch.setattr(deconvolution, "ITERATIONS", 500)
    rng = np.random.default_rng(0)
    design, target = rng.normal(size=(20, 30)), rng.normal(size=20)
    inverse = np.linalg.inv(design.T @ design + 3 * np.eye(30))  # a ridge of 1, and a penalty of 2
    actual = deconvolution._solve_non_negative(
        torch.tensor(target @ design @ inverse)[None], torch.tensor(2 * inverse)
    )
    expected = nnls(np.vstack([design, np.eye(30)]), np.r_[target, np.zeros(30)])[0]
    np.testing.assert_allclose(actual[0], expected, atol=1e-6)


@pytest.mark.parametrize(("direction_count", "fiber_count"), [(6, 1), (12, 1), (20, 2), (30, 3)])
def test_get_max_fiber_count_antipodal_directions_count_once(direction_count, fiber_count):
    hemisphere = generate_hemisphere_directions(direction_count)
    axes = np.vstack([np.zeros((1, 3)), hemisphere, -hemisphere])
    table = GradientTable(2000.0 * axes.any(axis=1), axes)
    assert get_max_fiber_count(table) == fiber_count
    assert (
        fit_fibers(simulate_voxels(table, "three")[0], table, RESPONSE, CPU).axes.shape[1]
        == fiber_count
    )


def test_solvers_meta_input_stays_on_its_device():
    def make_meta_tensor(*shape):
        return torch.empty(shape, device="meta")

    weights = deconvolution._solve_non_negative(make_meta_tensor(9, 20), make_meta_tensor(20, 20))
    assert deconvolution._extract_lobes(weights, make_meta_tensor(20, 3), 3).is_meta
    assert compute_principal_eigenvectors(make_meta_tensor(3, 3, 9)).is_meta


@pytest.mark.usefixtures("gpu")
def test_fit_tensors_and_fibers_cuda_matches_cpu():
    table, cuda = phantom.make_gradient_table([(1000, 30), (2500, 30)]), torch.device("cuda")
    signal, _ = simulate_voxels(table, "60 degrees")
    fa = [fit_tensors(signal, table, device).fa for device in (CPU, cuda)]
    np.testing.assert_allclose(*fa, atol=1e-3)
    expected, actual = (fit_fibers(signal, table, RESPONSE, device) for device in (CPU, cuda))
    assert np.median(compute_angular_errors(actual, expected.axes[:, :2])) < 0.1
