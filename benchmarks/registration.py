"""Spatial normalization of one brain, including the inverse, compared with greedy and ANTs."""

from benchmarks.harness import DATA, BenchmarkRow, measure_cost, run_peer
from benchmarks.validation import heads
from bids_app.atlases import find_atlas, load_atlas, load_template
from bids_app.atlases.templates import MNI_2009C
from bids_app.imaging.grids import (
    MARGIN_MM,
    crop_to_mask,
    get_mask_coordinates,
    resample_to_voxel_size,
)
from bids_app.imaging.registration.normalization import register_linear, register_nonlinear
from bids_app.imaging.segmentation.regions import resample_labels
from bids_app.imaging.t1w import normalize_t1w
from bids_app.io.images import read_volume, write_volume

HEAD = "aomic0001"
PEERS = {"greedy": "greedy", "ants": "ANTs SyN-CC"}


def run_benchmark(directory):
    head, mask, reference_labels = heads.read_brain(DATA, HEAD)
    template = load_template(MNI_2009C)
    labels = load_atlas(find_atlas("DK82"), MNI_2009C, directory).labels
    brain = normalize_t1w(head, mask, template).brain  # bias-corrected; also a warm-up

    def build_row(implementation, cost, regions):
        dice = heads.compute_mean_dice(regions.data, reference_labels.data)
        return BenchmarkRow(
            "Registration to the template", HEAD, implementation, cost, f"Dice {dice:.3f}"
        )

    normalization, cost = measure_cost(
        lambda: register_nonlinear(brain, template, register_linear(brain, template))
    )
    yield build_row(
        "connectomap",
        cost,
        resample_labels(labels, mask, normalization.map_to_template(get_mask_coordinates(mask))),
    )

    # The peers register on the template's grid, so resample it to the grid that connectomap uses.
    coarse = resample_to_voxel_size(crop_to_mask(template, template.data > 0, MARGIN_MM), 2)
    paths = [directory / f"{name}.nii" for name in ("brain", "template", "labels", "regions")]
    for path, volume in zip(paths, (brain, coarse, labels), strict=True):
        write_volume(path, volume)
    for method, name in PEERS.items():
        cost = run_peer("register", method, *paths)
        yield build_row(name, cost, read_volume(paths[-1]))
