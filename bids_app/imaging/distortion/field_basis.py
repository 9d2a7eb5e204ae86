"""A prior for the susceptibility displacement of a brain, as a small set of basis functions.

The field comes from air and bone outside the brain, so it is smooth deep inside and varies fastest
above the skull base. Each function is scaled to its prior standard deviation, in mm.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bids_app.imaging.registration.normalization import Normalization

COMPONENT_COUNT = 80
COVARIANCE_POINT_COUNT = 3000
LINEAR_STD_PER_MM = 0.02  # residual shim gradients
# Sources outside the brain: distance from its surface, spacing, and standard deviation on it.
SOURCE_DEPTH_MM, SOURCE_SPACING_MM = 10.0, 20.0
VAULT_STD_MM, SKULL_BASE_STD_MM = 0.5, 2.0
SKULL_BASE_HEIGHT_MM, SKULL_BASE_TRANSITION_MM = -15.0, 10.0  # z, in template coordinates
# The sphenoid and ethmoid sinuses and both mastoids: template coordinates and relative strength.
CAVITIES = ((0.0, 30.0, -40.0, 1.0), (52.0, -22.0, -45.0, 0.45), (-52.0, -22.0, -45.0, 0.45))
CAVITY_RADIUS_MM, CAVITY_STD_MM = 12.0, 14.0
CAVITY_INDEPENDENT_FRACTION = 0.3  # the cavities' fields have one sign, so they mostly covary
INTERIOR_SPACING_MM, INTERIOR_SIGMA_MM, INTERIOR_STD_MM = 30.0, 21.0, 0.5


def build_field_basis(
    points: Tensor, surface: Tensor, normals: Tensor, normalization: Normalization
) -> Tensor:
    """Evaluate the principal components of the prior displacement.

    Parameters
    ----------
    points : Tensor, shape (points, 3)
        World coordinates that fill the brain.
    surface, normals : Tensor, shape (surface points, 3)
        World coordinates of the brain's surface, and outward vectors of any length.
    normalization : Normalization
        Locates the skull base and the air cavities.

    Returns
    -------
    Tensor, shape (points, components)
        Displacements in mm with zero mean, whose coefficients have a standard normal prior.
    """
    sources = _average_cells(surface + SOURCE_DEPTH_MM * normalize(normals), SOURCE_SPACING_MM)
    depths = SKULL_BASE_HEIGHT_MM - normalization.map_to_template(sources)[:, 2]
    source_stds = VAULT_STD_MM + SKULL_BASE_STD_MM * (depths / SKULL_BASE_TRANSITION_MM).sigmoid()
    distances = torch.cdist(points, sources).clamp(min=SOURCE_DEPTH_MM / 2)
    centers = _average_cells(points, INTERIOR_SPACING_MM)
    cavities = _compute_cavity_fields(points, normalization)
    columns = [
        LINEAR_STD_PER_MM * points,
        source_stds * (SOURCE_DEPTH_MM / distances).square(),
        INTERIOR_STD_MM * (-0.5 * (torch.cdist(points, centers) / INTERIOR_SIGMA_MM) ** 2).exp(),
        CAVITY_INDEPENDENT_FRACTION * cavities,
        cavities.sum(1, keepdim=True),
    ]
    basis = torch.cat(columns, dim=1)
    basis -= basis.mean(0)
    subset = basis[:: max(len(points) // COVARIANCE_POINT_COUNT, 1)]
    components = torch.linalg.eigh((subset.T @ subset).double()).eigenvectors
    return basis @ components[:, -COMPONENT_COUNT:].float()


def _compute_cavity_fields(points: Tensor, normalization: Normalization) -> Tensor:
    """Return the (points, cavities) fields of softened dipoles along the head's long axis."""
    cavities = points.new_tensor(CAVITIES)
    offsets = (
        points[:, None] - normalization.map_from_template(cavities[:, :3])
    ) / CAVITY_RADIUS_MM
    long_axis = normalize(points.new_tensor(normalization.affine[:3, 2]), dim=0)
    squared_radii = offsets.square().sum(-1)
    dipoles = (3 * (offsets @ long_axis) ** 2 - squared_radii) / (squared_radii + 1) ** 2.5
    return CAVITY_STD_MM * cavities[:, 3] * dipoles


def compute_cell_indices(points: Tensor, cell_mm: float) -> Tensor:
    """Number the occupied cells of a cubic lattice, and return the index of each point's cell."""
    cells = ((points - points.amin(0)) / cell_mm).long()
    size = cells.max() + 1
    return ((cells[:, 0] * size + cells[:, 1]) * size + cells[:, 2]).unique(return_inverse=True)[1]


def _average_cells(points: Tensor, cell_mm: float) -> Tensor:
    """Return the centroid of the points in each cell of a cubic lattice that is well filled."""
    indices = compute_cell_indices(points, cell_mm)
    counts = indices.bincount()
    centroids = points.new_zeros(len(counts), 3).index_add(0, indices, points) / counts[:, None]
    return centroids[counts > 0.3 * counts.median()]
