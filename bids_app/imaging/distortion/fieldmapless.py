"""Estimation of susceptibility distortion from the anatomy, without a field map.

A displacement along the phase-encoding axis and a rigid transform are fitted by robust Gauss-Newton
to an image that the anatomy predicts. The displacement is scored on held-out blocks of the brain.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import normalize

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.distortion.contrast_model import ContrastModel, Prediction
from bids_app.imaging.distortion.displacement import Distortion, PhaseEncoding
from bids_app.imaging.distortion.field_basis import build_field_basis, compute_cell_indices
from bids_app.imaging.distortion.field_registration import resample_field
from bids_app.imaging.distortion.phase import smooth_field
from bids_app.imaging.grids import unmask_values
from bids_app.imaging.registration.rigid import HEAD_RADIUS_MM
from bids_app.imaging.sampling import (
    compute_border_distance,
    sample_image,
    sample_volume,
    to_tensor,
    transform_points,
)
from bids_app.imaging.volume import Volume

RIGID_COUNT = 6  # the parameters are 3 translations, 3 rotations, and the field's coefficients
RIGID_STD_MM = 1.0  # prior standard deviation of the change to the rigid registration
RIGID_ITERATIONS, TRAINING_ITERATIONS, FINAL_ITERATIONS = 3, 6, 6
STEP_SIZE = 1.5  # the refitted gain absorbs part of each residual, so a full step is too short
CAUCHY_DEVIATIONS = 1.5  # a residual of this many standard deviations has half the weight
VARIANCE_SIGMA_MM = 8.0  # scale of the local residual variance, which downweights dropout
OUTLINE_MM, OUTLINE_WEIGHT = 3.0, 0.4  # the outline depends on the mask and on dropout
BLOCK_MM, HELD_OUT_INTERVAL = 16.0, 3  # every third block is held out
MIN_IMPROVEMENT, MIN_T_VALUE = 0.03, 2.5
MIN_MEAN_MM = 0.5  # undistorted scans give estimates of 0.3 to 0.4 mm


@dataclass(frozen=True)
class FieldmaplessFit:
    """A distortion estimated from the anatomy, and the evidence for it.

    Attributes
    ----------
    distortion : Distortion
        On the grid of the reference. Its field is in Hz only if `encoding` is the true one.
    encoding : PhaseEncoding
        The candidate with the largest `improvement`.
    anatomy_to_reference : ndarray, shape (4, 4)
        Rigid transform to the corrected reference.
    mean_mm, amplitude_mm : float
        Mean and 99th percentile of the absolute displacement in the brain.
    improvement, t_value : float
        Relative decrease of the held-out loss from a rigid fit, and its paired t over blocks.
    """

    distortion: Distortion
    encoding: PhaseEncoding
    anatomy_to_reference: np.ndarray
    mean_mm: float
    amplitude_mm: float
    improvement: float
    t_value: float

    @property
    def is_supported(self) -> bool:
        """Whether the estimate exceeds its own error, and clearly improves the held-out blocks."""
        is_improved = self.improvement >= MIN_IMPROVEMENT and self.t_value >= MIN_T_VALUE
        return is_improved and self.mean_mm >= MIN_MEAN_MM


def estimate_fieldmapless_distortion(
    reference: Volume,
    encodings: Sequence[PhaseEncoding],
    anatomy: Anatomy,
    anatomy_to_reference: np.ndarray,
    device: torch.device | str = "cpu",
) -> FieldmaplessFit:
    """Estimate the distortion of an echo-planar volume by registering it to the anatomy.

    Parameters
    ----------
    reference : Volume
        An uncorrected BOLD or b = 0 volume.
    encodings : sequence of PhaseEncoding
        The candidates. Only the axis affects the displacement.
    anatomy : Anatomy
        The processed T1w of the same participant.
    anatomy_to_reference : ndarray, shape (4, 4)
        Their rigid registration.
    device : torch.device or str
        Where to compute.

    Returns
    -------
    FieldmaplessFit
        Apply it only if `is_supported`.
    """
    problem = _Problem(reference, anatomy, anatomy_to_reference, device)
    blocks = compute_cell_indices(problem.model.points, BLOCK_MM)
    is_training = blocks % HELD_OUT_INTERVAL > 0
    rigid = problem.minimize(problem.initialize(), is_training, RIGID_ITERATIONS)

    to_anatomy = np.linalg.inv(anatomy_to_reference[:3, :3])
    directions = normalize(
        to_tensor(np.array([item.direction for item in encodings]) @ to_anatomy.T, device)
    )
    trials = [
        problem.minimize(replace(rigid, direction=direction), is_training, TRAINING_ITERATIONS)
        for direction in directions
    ]
    scores = [_score_blocks(rigid, trial, blocks, ~is_training) for trial in trials]
    index = scores.index(max(scores))
    final = problem.minimize(trials[index], torch.ones_like(is_training), FINAL_ITERATIONS)
    return _build_fit(problem, final, reference, encodings[index], scores[index])


@dataclass(frozen=True)
class _Estimate:
    """Parameters, with the prediction and the (points,) `validity` weights at their positions.

    `direction` is the phase-encoding axis in the anatomy's world, or zero for a rigid estimate.
    """

    parameters: Tensor
    direction: Tensor
    prediction: Prediction
    validity: Tensor

    def compute_std(self) -> Tensor:
        """Return a robust standard deviation of the residuals."""
        return 1.5 * self.prediction.residuals[self.validity > 0].abs().nanmedian() + 1e-4

    def compute_robust_weights(self) -> Tensor:
        z_scores = self.prediction.residuals / self.compute_std()
        return self.validity / (1 + (z_scores / CAUCHY_DEVIATIONS) ** 2)


class _Problem:
    """The penalized least-squares problem, at the points of the anatomy's `ContrastModel`."""

    def __init__(
        self,
        reference: Volume,
        anatomy: Anatomy,
        anatomy_to_reference: np.ndarray,
        device: torch.device | str,
    ) -> None:
        self.model = model = ContrastModel(anatomy, reference.voxel_mm, device)
        self.basis = build_field_basis(
            model.points, *model.compute_surface(), anatomy.normalization
        )
        self.offsets = (model.points - model.points.mean(0)) / HEAD_RADIUS_MM
        data = reference.data
        self.image = to_tensor(data / np.median(data[data > data.mean()]), device)[None]
        self.anatomy_to_reference = anatomy_to_reference
        self.to_voxels = np.linalg.inv(reference.voxel_to_world) @ anatomy_to_reference
        self.depths_mm = -sample_volume(model.distance_mm, model.points)
        self.is_intact = sample_volume(anatomy.lesion, model.points, "nearest") == 0
        self.precisions = self.basis.new_ones(RIGID_COUNT + self.basis.shape[1])
        self.precisions[:RIGID_COUNT] = RIGID_STD_MM**-2

    def initialize(self) -> _Estimate:
        ones = self.basis.new_ones(len(self.basis))
        prediction = Prediction(0 * ones, 0 * self.offsets, ones)
        estimate = _Estimate(0 * self.precisions, ones.new_zeros(3), prediction, ones)
        for _ in range(RIGID_ITERATIONS):  # alternate the fits of the tissue weights and the gain
            estimate = self._evaluate(estimate.parameters, estimate)
        return estimate

    def minimize(self, estimate: _Estimate, is_fitted: Tensor, iteration_count: int) -> _Estimate:
        """Take Gauss-Newton steps on the points that `is_fitted` selects."""
        for _ in range(iteration_count):
            step = self._compute_step(estimate, is_fitted)
            estimate = self._evaluate(estimate.parameters - STEP_SIZE * step, estimate)
        return estimate

    def _evaluate(self, parameters: Tensor, previous: _Estimate) -> _Estimate:
        shift, rotation, coefficients = parameters.tensor_split([3, RIGID_COUNT])
        points = self.model.points + shift + torch.linalg.cross(rotation[None], self.offsets)
        points += (self.basis @ coefficients)[:, None] * previous.direction
        voxels = transform_points(self.to_voxels, points)
        values = sample_image(self.image, voxels, outside="border")[0]
        validity = (
            compute_border_distance(voxels, self.image.shape[1:]).clamp(0, 1) * self.is_intact
        )
        weights = replace(previous, validity=validity).compute_robust_weights()
        prediction = self.model.predict(values, weights, previous.prediction.gain)
        return _Estimate(parameters, previous.direction, prediction, validity)

    def _compute_step(self, estimate: _Estimate, is_fitted: Tensor) -> Tensor:
        # The gradient is the prediction's: the image's own is correlated with the residual, which
        # would displace any structure that the anatomy does not explain.
        residuals, gradients = estimate.prediction.residuals, estimate.prediction.gradients
        sums = self.model.smooth(
            torch.stack([residuals**2 * estimate.validity, estimate.validity]), VARIANCE_SIGMA_MM
        )
        variances = (estimate.compute_std() ** 2 + sums[0] / (sums[1] + 1e-6)) / 2
        weights = estimate.compute_robust_weights() * is_fitted / variances
        weights *= torch.where(self.depths_mm < OUTLINE_MM, OUTLINE_WEIGHT, 1)
        columns = [gradients, torch.linalg.cross(self.offsets, gradients)]
        columns.append((gradients @ estimate.direction)[:, None] * self.basis)
        design = torch.cat(columns, dim=1)
        weighted = design.T * weights
        normal = (weighted @ design).double() + self.precisions.diag()
        gradient = weighted @ residuals + self.precisions * estimate.parameters
        return torch.linalg.solve(normal, gradient.double()).float()


def _score_blocks(
    before: _Estimate, after: _Estimate, blocks: Tensor, is_scored: Tensor
) -> tuple[float, float]:
    """Return the relative decrease of the Cauchy loss, and its paired t value over blocks."""
    weights = before.validity * after.validity * is_scored
    scale = CAUCHY_DEVIATIONS * before.compute_std()
    losses = [
        blocks.bincount(weights * (estimate.prediction.residuals / scale).square().log1p())
        for estimate in (before, after)
    ]
    decreases = (losses[0] - losses[1])[losses[0] > 0]
    t_value = decreases.mean() / decreases.std() * len(decreases) ** 0.5
    return (decreases.sum() / losses[0].sum()).nan_to_num().item(), t_value.nan_to_num().item()


def _build_fit(
    problem: _Problem,
    estimate: _Estimate,
    reference: Volume,
    encoding: PhaseEncoding,
    score: tuple[float, float],
) -> FieldmaplessFit:
    """Convert the parameters to a rigid matrix, and to a field on the grid of `reference`."""
    model, device = problem.model, problem.basis.device
    displacements = problem.basis @ estimate.parameters[RIGID_COUNT:]
    median = displacements.median()  # `smooth_field` subtracts it, so it becomes a translation
    shift = (estimate.parameters[:3] + median * estimate.direction).cpu().numpy()
    angles = estimate.parameters[3:RIGID_COUNT].cpu().numpy() / HEAD_RADIUS_MM
    rotation, center = Rotation.from_rotvec(angles).as_matrix(), model.points.mean(0).cpu().numpy()
    matrix = problem.anatomy_to_reference @ from_matvec(
        rotation, center + shift - rotation @ center
    )
    mask = model.distance_mm.with_data(model.mask.cpu().numpy())
    field_hz = unmask_values(mask, displacements.cpu().numpy() / encoding.displacement_mm_per_hz)
    field_hz = smooth_field(field_hz, mask.data, device)
    distortion = Distortion(resample_field(field_hz, reference, np.linalg.inv(matrix), device))
    sizes_mm = (displacements - median)[(problem.depths_mm > 0) & (estimate.validity > 0)].abs()
    summary = sizes_mm.mean().item(), sizes_mm.quantile(0.99).item()
    return FieldmaplessFit(distortion, encoding, matrix, *summary, *score)
