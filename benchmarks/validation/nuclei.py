"""Dice of the subcortical regions of DK82 and HOAAL132 against manual and FreeSurfer labels.

Run as `python -m benchmarks.validation.nuclei [HEAD ...]`. A head that contributed to the priors is
processed with priors that were built without it. "warped" is the atlas as warped, without CSF.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.build_priors import write_held_out_priors
from benchmarks.harness import DATA
from benchmarks.validation import heads
from bids_app.atlases import find_atlases, load_atlas
from bids_app.imaging.grids import get_mask_coordinates, restore_grid
from bids_app.imaging.segmentation.regions import resample_labels
from bids_app.imaging.tissue_labels import NUCLEUS_NAMES, NUCLEUS_TYPES, Tissue
from bids_app.io.images import write_volume
from bids_app.io.outputs import DerivativeWriter
from bids_app.io.scans import AnatScan, ImageFile
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import load_anatomy, process_anatomy


def find_nucleus_indices(atlas):
    """Return the label of each nucleus by its name, independently of `match_nuclei`."""
    names = atlas.table.set_index("index")["name"]
    return [
        names.index[names.str.match(f"{side[0]}[a-z]*_{nucleus}", case=False)].item()
        for side, nucleus in map(str.split, NUCLEUS_NAMES)
    ]


def score_head(name, directory):
    """Process one head, and yield the lines of its report."""
    head, labels = heads.read_head(DATA, name)
    settings = ParticipantSettings(bids_dir=directory, output_dir=directory)
    atlases = [
        load_atlas(source, settings.template, settings.work_directory / "atlases")
        for source in find_atlases(["DK82", "HOAAL132"])
    ]
    path, writer = directory / "T1w.nii", DerivativeWriter(directory, "anat", "sub-01")
    write_volume(path, head)
    scan = AnatScan(name="sub-01", t1w=ImageFile(path, {}))
    result = process_anatomy(
        scan, atlases, settings, writer, write_held_out_priors(name, directory)
    )
    yield f"{result.status}: {result.checks[-1].reason}"

    anatomy = load_anatomy(writer, atlases, settings)
    parenchyma = anatomy.tissue.with_data(anatomy.tissue.data > Tissue.CSF)
    points = anatomy.normalization.map_to_template(get_mask_coordinates(parenchyma))
    is_manual = name in heads.MANUAL_HEAD_AGES
    expected = heads.to_nuclei(
        labels.data, heads.MANUAL_NUCLEI if is_manual else heads.FREESURFER_NUCLEI
    )
    for atlas in atlases:
        warped = resample_labels(atlas.labels, parenchyma, points)
        for stage, regions in [("warped", warped), ("written", anatomy.regions[atlas.name])]:
            actual = heads.to_nuclei(restore_grid(regions, head).data, find_nucleus_indices(atlas))
            dice = heads.compute_dice(actual, expected, len(NUCLEUS_NAMES)).reshape(2, -1).mean(0)
            yield f"{atlas.name:9}{stage:8}{dice.mean():.3f} {dice.round(3)}"
    if not is_manual:
        regions = restore_grid(anatomy.regions["DK82"], head)
        yield f"all of DK82      {heads.compute_mean_dice(regions.data, labels.data):.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="*", default=[*heads.MANUAL_HEAD_AGES, *heads.HEADS])
    arguments = parser.parse_args()
    print(f"Mean Dice, then that of: {', '.join(NUCLEUS_TYPES)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.heads:
            for line in score_head(name, Path(temporary_directory)):
                print(f"{name:12}{line}", flush=True)
