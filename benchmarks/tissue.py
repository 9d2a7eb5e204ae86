"""Bias field correction and tissue segmentation of one head, compared with N4 and Atropos."""

import numpy as np

from benchmarks.harness import DATA, BenchmarkRow, measure_cost, run_peer
from benchmarks.validation import heads
from bids_app.atlases import load_template
from bids_app.atlases.templates import MNI_2009C
from bids_app.imaging.t1w import normalize_t1w
from bids_app.io.images import read_volume, write_volume

HEAD = "aomic0001"


def run_benchmark(directory):
    head, mask, reference_labels = heads.read_brain(DATA, HEAD)
    template = load_template(MNI_2009C)

    def build_row(implementation, cost, brain, tissue):
        gray, white = heads.compute_tissue_dice(tissue.data, reference_labels.data)
        wm_intensities = brain.data[np.isin(reference_labels.data, heads.WHITE_MATTER)]
        accuracy = (
            f"Dice {gray:.3f} gray, {white:.3f} white; "
            f"white matter varies by {wm_intensities.std() / wm_intensities.mean():.1%}"
        )
        return BenchmarkRow("Bias field and tissue classes", HEAD, implementation, cost, accuracy)

    def segment_with_connectomap():  # includes the affine registration for the priors
        return normalize_t1w(head, mask, template, nonlinear=False)

    segment_with_connectomap()
    anatomy, cost = measure_cost(segment_with_connectomap)
    yield build_row("connectomap", cost, anatomy.brain, anatomy.tissue)

    paths = [directory / f"{name}.nii" for name in ("head", "mask", "brain", "tissue")]
    write_volume(paths[0], head)
    write_volume(paths[1], mask)
    cost = run_peer("segment", *paths)
    yield build_row("ANTs N4 and Atropos", cost, *map(read_volume, paths[2:]))
