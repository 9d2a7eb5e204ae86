"""Loading of an atlas into template space, with its region table."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.atlases.cache import compute_atlas_cache_key
from bids_app.atlases.parcellations import read_parcellation
from bids_app.atlases.placement import check_placement, describe_regions
from bids_app.atlases.reference_segmentation import CORTICAL_LOBES, build_reference_segmentation
from bids_app.atlases.sources import AtlasSource, find_atlas
from bids_app.atlases.templates import MNI_2009C, find_template_files, load_template
from bids_app.imaging.volume import Volume
from bids_app.io.files import read_arrays, write_arrays
from bids_app.statistics.networks import assign_networks


@dataclass(frozen=True)
class Atlas:
    """A parcellation in template space.

    Attributes
    ----------
    source : AtlasSource
        The files from which it was read.
    labels : Volume
        Integer label image, 0 for the background.
    table : DataFrame
        One row per region, with columns `index`, `name`, `hemisphere`, `x`, `y`, `z`, `lobe` and
        `network`.
    """

    source: AtlasSource
    labels: Volume
    table: pd.DataFrame

    @property
    def name(self) -> str:
        """The atlas's name in file names."""
        return self.source.name

    @property
    def names(self) -> list[str]:
        """The regions' names, in the order of every matrix."""
        return self.table["name"].tolist()

    @property
    def indices(self) -> np.ndarray:
        """The regions' values in `labels`, ascending, in the order of `names`."""
        return self.table["index"].to_numpy()

    @property
    def cortical_indices(self) -> np.ndarray:
        """The indices of the regions of the cerebral cortex."""
        return self.indices[self.table["lobe"].isin(CORTICAL_LOBES)]

    @property
    def parenchyma_indices(self) -> np.ndarray:
        """The indices of the regions that contain no CSF."""
        return self.indices[self.table["lobe"].notna()]


def load_atlas(source: AtlasSource, template: str, cache_directory: Path) -> Atlas:
    """Read and validate an atlas, and resample it to a template.

    Parameters
    ----------
    source : AtlasSource
        Output of `find_atlas`.
    template : str
        Name of the target template.
    cache_directory : Path
        Directory in which the result is cached.

    Returns
    -------
    Atlas

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     atlas = load_atlas(find_atlas("DK82"), "MNI152NLin2009cAsym", Path(directory))
    >>> len(atlas.names)
    82
    """

    def build_arrays() -> dict[str, np.ndarray]:
        labels, table = read_parcellation(source)
        labels = resample_to_template(labels, source.space, template, cache_directory)
        reference = load_reference_segmentation(template, cache_directory)
        table = describe_regions(table, labels, reference)
        check_placement(source, table, labels, load_template(template))
        columns = {name: np.array(column.tolist()) for name, column in table.items()}
        return vars(labels) | columns

    template_files = (*find_template_files(source.space), *find_template_files(template))
    key = compute_atlas_cache_key(*source.files, *template_files)
    arrays = load_or_build(cache_directory / f"{source.name}-{key}.npz", build_arrays)
    labels = Volume(arrays.pop("data"), arrays.pop("voxel_to_world"))
    table = pd.DataFrame(arrays).replace("", np.nan)
    networks = assign_networks(table)
    return Atlas(source, labels, table.drop(columns="network", errors="ignore").join(networks))


def load_reference_segmentation(template: str, cache_directory: Path) -> Volume:
    """Return the labels of `read_reference_table` in the space of `template`."""

    def build_arrays() -> dict[str, np.ndarray]:
        labels = build_reference_segmentation()
        return vars(resample_to_template(labels, MNI_2009C, template, cache_directory))

    key = compute_atlas_cache_key(*find_atlas("DK82").files, *find_template_files(template))
    return Volume(**load_or_build(cache_directory / f"reference-{key}.npz", build_arrays))


def resample_to_template(
    labels: Volume, space: str, template: str, cache_directory: Path
) -> Volume:
    """Resample `labels` from the template `space` to `template`, if they differ."""
    if space == template:
        return labels
    from bids_app.atlases.spaces import resample_labels_to_template  # only this needs torch

    return resample_labels_to_template(labels, space, template, cache_directory)


def load_or_build(
    path: Path, build_arrays: Callable[[], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Read the cache file `path`, after writing it with `build_arrays` if it does not exist."""
    if not path.exists():
        write_arrays(path, build_arrays())
    return read_arrays(path)
