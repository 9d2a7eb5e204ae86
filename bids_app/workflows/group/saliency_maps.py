"""Saliency as images. Only this part of the group level may need an imaging library."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bids_app.imaging.volume import Volume
from bids_app.io.analyses import sanitize_filename
from bids_app.io.connectomes.regions import find_atlas_image
from bids_app.workflows.group.analysis_writer import AnalysisWriter
from bids_app.workflows.group.group_data import GroupData

if TYPE_CHECKING:
    from bids_app.atlases import AtlasSource


def get_atlas_name(atlas_spec: str) -> str:
    """Return the name in file names of an atlas that is given by name or by path."""
    return atlas_spec if atlas_spec.isalnum() else _find_atlas(atlas_spec).name


def write_saliency_maps(data: GroupData, atlas_spec: str | None, writer: AnalysisWriter) -> None:
    """Write each class's saliency, if any, as an image of the atlas's regions."""
    if (saliency := writer.directory.read_table("saliency")) is None:
        return
    cohort = data.cohort
    try:
        label_image = _find_label_image(
            data, atlas_spec or cohort.atlas, writer.settings.work_directory / "atlases"
        )
    except ModuleNotFoundError as error:
        writer.skipped["saliency maps"] = f"{error.name} is not installed."
        return
    if label_image is None:
        writer.skipped["saliency maps"] = (
            f"No label image of the atlas {cohort.atlas} was found. Pass its path to --atlas."
        )
        return

    labels, indices = label_image
    region_indices = pd.Index(indices).get_indexer(labels.data.round().ravel())
    file_labels = {name: sanitize_filename(name) for name in saliency["class"]}
    if len({label.casefold() for label in file_labels.values()}) < len(file_labels):
        file_labels = {
            name: f"{label}-{number}" for number, (name, label) in enumerate(file_labels.items(), 1)
        }
    for name, table in saliency.groupby("class"):
        values = table.set_index("region")["saliency"][cohort.region_names].fillna(0)
        voxel_values = (
            np.append(values, 0).astype(np.float32)[region_indices].reshape(labels.data.shape)
        )
        writer.directory.write_saliency_map(
            file_labels[name], Volume(voxel_values, labels.voxel_to_world), name
        )


def _find_label_image(
    data: GroupData, atlas_spec: str, cache_directory: Path
) -> tuple[Volume, pd.Series] | None:
    """Return the dataset's, the user's or a built-in label image, and each region's label."""
    from bids_app.atlases import load_atlas
    from bids_app.atlases.sources import BUILT_IN_ATLASES
    from bids_app.io.images import read_volume

    cohort = data.cohort
    image = find_atlas_image(data.selection.roots, cohort.atlas)
    if image and cohort.regions["index"].notna().all():
        return read_volume(image), cohort.regions["index"]
    if atlas_spec.isalnum() and atlas_spec.upper() not in BUILT_IN_ATLASES:
        return None
    source = _find_atlas(atlas_spec)
    atlas = load_atlas(source, source.space, cache_directory)
    if not set(cohort.region_names) <= set(atlas.names):
        return None
    return atlas.labels, atlas.table.set_index("name")["index"][cohort.region_names]


def _find_atlas(atlas_spec: str) -> "AtlasSource":
    """Find an atlas. It is not resampled here, so any space serves if its name has none."""
    from bids_app.atlases import find_atlas
    from bids_app.atlases.templates import MNI_2009C

    has_space = any(f"{key}-" in Path(atlas_spec).name for key in ("space", "tpl"))
    return find_atlas(atlas_spec, None if has_space else MNI_2009C)
