"""Cached registration between templates, and resampling of labels between them."""

from pathlib import Path

import numpy as np

from bids_app.atlases import symmetric
from bids_app.atlases.cache import compute_atlas_cache_key
from bids_app.atlases.reference_segmentation import CORTICAL_LOBES, read_reference_table
from bids_app.atlases.templates import (
    MNI_2009C,
    find_template_files,
    load_template,
    locate_package_file,
)
from bids_app.imaging.grids import MARGIN_MM, crop_to_mask
from bids_app.imaging.registration.normalization import (
    Normalization,
    register_linear,
    register_nonlinear,
)
from bids_app.imaging.sampling import build_world_grid, sample_volume
from bids_app.imaging.segmentation.regions import Structure
from bids_app.imaging.volume import Volume
from bids_app.io.files import write_arrays
from bids_app.io.images import read_volume
from bids_app.io.transforms import read_normalization, write_normalization


def register_templates(space: str, template: str, cache_directory: Path) -> Normalization:
    """Return the normalization of the template `space` to `template`.

    Parameters
    ----------
    space, template : str
        Names of the moving and the fixed template.
    cache_directory : Path
        Directory in which the transforms are cached.

    Returns
    -------
    Normalization
        Its native space is `space`. The identity if both names are equal.
    """
    if space == template:
        return Normalization(np.eye(4))
    key = compute_atlas_cache_key(*find_template_files(space), *find_template_files(template))
    forward_path = cache_directory / f"{space}-{template}-{key}.h5"
    inverse_path = cache_directory / f"{template}-{space}-{key}.h5"
    if not (forward_path.exists() and inverse_path.exists()):
        normalization = _normalize(load_template(space), load_template(template))
        write_normalization(forward_path, inverse_path, normalization)
    return read_normalization(forward_path, inverse_path)


def resample_labels_to_template(
    labels: Volume, space: str, template: str, cache_directory: Path
) -> Volume:
    """Resample `labels` from the template `space` to `template`, by nearest neighbor."""
    brain = load_template(template)
    grid = crop_to_mask(brain, brain.data > 0, MARGIN_MM)
    points = build_world_grid(grid)
    if space == MNI_2009C:  # use one registration for both directions, for consistency
        points = register_templates(template, space, cache_directory).map_to_template(points)
    else:
        points = register_templates(space, template, cache_directory).map_from_template(points)
    return grid.with_data(sample_volume(labels, points, "nearest").numpy().astype(np.int32))


def map_labels_to_structures(reference: Volume) -> Volume:
    """Convert the labels of the reference segmentation to `Structure` values."""
    lobes = read_reference_table()["lobe"]
    structures = np.select(
        [lobes.isin(CORTICAL_LOBES), lobes == "subcortical"],
        [Structure.CORTEX, Structure.DEEP_GRAY],
        Structure.HINDBRAIN,
    )
    return reference.with_data(np.append(0, structures).astype(np.uint8)[reference.data])


def map_labels_to_nuclei(reference: Volume) -> Volume:
    """Number the nuclei of the reference segmentation from 1, in the order of `NUCLEUS_NAMES`."""
    is_nucleus = np.append(False, read_reference_table()["lobe"] == "subcortical")
    return reference.with_data((is_nucleus.cumsum() * is_nucleus).astype(np.uint8)[reference.data])


def write_symmetric_field(path: Path) -> None:
    """Register ICBM 2009a symmetric to the default template, for `resample_from_symmetric`."""
    moving = read_volume(locate_package_file(symmetric.SYMMETRIC_T1W))
    template = load_template(MNI_2009C)
    normalization = _normalize(moving, template)
    spacing = symmetric.NODE_SPACING_MM
    nodes = build_world_grid(crop_to_mask(template, template.data > 0, 2 * spacing))
    nodes = nodes[::spacing, ::spacing, ::spacing]
    displacement = (normalization.map_from_template(nodes) - nodes) / symmetric.DISPLACEMENT_UNIT_MM
    stored = displacement.movedim(-1, 0).round().numpy().astype(np.int16)
    write_arrays(path, {"displacement": stored, "origin_mm": nodes[0, 0, 0].numpy()})


def _normalize(brain: Volume, template: Volume) -> Normalization:
    return register_nonlinear(brain, template, register_linear(brain, template))


if __name__ == "__main__":
    write_symmetric_field(symmetric.SYMMETRIC_FIELD_PATH)
