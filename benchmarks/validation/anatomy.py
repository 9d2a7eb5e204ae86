"""Dice against FreeSurfer on real and degraded heads, and the QC status of invalid images.

Run as `python -m benchmarks.validation.anatomy [--head NAME] [CASE ...]`. Each head is
processed with priors that were built without it.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.build_priors import write_held_out_priors
from benchmarks.harness import DATA
from benchmarks.validation import heads
from bids_app.atlases import find_atlas, load_atlas
from bids_app.errors import UnusableDataError
from bids_app.imaging.grids import get_mask_coordinates, restore_grid
from bids_app.imaging.segmentation.regions import resample_labels
from bids_app.imaging.volume import Volume
from bids_app.io.images import read_volume, write_volume
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.scans import AnatScan, ImageFile
from bids_app.qc.checks import QCStatus
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import load_anatomy, process_anatomy


def make_intensity_case(transform):
    """Make a case that changes the voxels of the head at 2 mm. The heads' axes are L, I, A."""

    def case(head, labels):
        head, labels = heads.downsample_head(head, labels)
        return head.with_data(transform(head.data, labels.data).astype(np.float32)), labels

    return case


def generate_noise(shape):
    return np.random.default_rng(0).normal(size=shape)


def replace_with_texture(data, labels):
    return np.where(labels, 80 + 200 * ndimage.gaussian_filter(generate_noise(data.shape), 2), data)


def replace_with_sphere(data, _):
    radii = np.linalg.norm(np.indices(data.shape) - 64, axis=0)
    return 100 * (radii < 36) + abs(generate_noise(data.shape))


def crop_to_half(head, labels):
    return tuple(
        Volume(volume.data[:64], volume.voxel_to_world)
        for volume in heads.downsample_head(head, labels)
    )


CASES = {
    "plain": lambda head, labels: (head, labels),
    "affine": lambda head, labels: (head, labels),
    "nod-up": partial(heads.rotate_head, axis="x", degrees=30),
    "nod-down": partial(heads.rotate_head, axis="x", degrees=-30),
    "roll": partial(heads.rotate_head, axis="y", degrees=30),
    "turn": partial(heads.rotate_head, axis="z", degrees=30),
    "shifted": heads.shift_origin,
    "bias": heads.add_bias_field,
    "2mm": heads.downsample_head,
    "thick": partial(heads.downsample_head, factors=(1, 3, 1)),
    "stripped": heads.strip_skull,
    # The remaining cases must not pass QC.
    "noise": make_intensity_case(lambda data, _: 100 + 20 * generate_noise(data.shape)),
    "texture": make_intensity_case(replace_with_texture),
    "ball": make_intensity_case(replace_with_sphere),
    "inverted": make_intensity_case(
        lambda data, labels: np.where(labels, data[labels > 0].max() - data, data)
    ),
    "upside-down": make_intensity_case(lambda data, _: data[::-1, ::-1]),
    "back-to-front": make_intensity_case(lambda data, _: data[::-1, :, ::-1]),
    "half": crop_to_half,
}


def score_case(case, name, directory):
    """Process one head, and describe the result."""
    head, reference_labels = CASES[case](*heads.read_head(DATA, name))
    registration = "affine" if case == "affine" else "nonlinear"
    settings = ParticipantSettings(
        bids_dir=directory, output_dir=directory, registration=registration
    )
    atlases = [
        load_atlas(find_atlas("DK82"), settings.template, settings.work_directory / "atlases")
    ]
    path, writer = directory / "T1w.nii", DerivativeWriter(directory, "anat", "sub-01")
    write_volume(path, head)
    try:
        result = process_anatomy(
            AnatScan(name="sub-01", t1w=ImageFile(path, {})),
            atlases,
            settings,
            writer,
            write_held_out_priors(name, directory),
        )
    except UnusableDataError:
        return "rejected: no brain found"
    qc_summary = f"{result.status}: {' '.join(check.reason for check in result.checks)}"
    if result.status == QCStatus.FAIL:
        return qc_summary
    anatomy = load_anatomy(writer, atlases, settings)
    points = anatomy.normalization.map_to_template(get_mask_coordinates(anatomy.mask))
    warped = restore_grid(resample_labels(atlases[0].labels, anatomy.mask, points), head)
    written = read_volume(writer.get_path(OutputSuffix.REGIONS, atlas="DK82"))
    dice = [
        heads.compute_mean_dice(volume.data, reference_labels.data) for volume in (warped, written)
    ]
    return f"warp {dice[0]:.3f}, written {dice[1]:.3f}, {qc_summary}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--head", action="append", choices=heads.HEADS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for case in arguments.cases:
            for name in arguments.head or heads.HEADS:
                print(
                    f"{case:14}{name:11}{score_case(case, name, Path(temporary_directory))}",
                    flush=True,
                )
