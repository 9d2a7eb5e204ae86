"""Gibbs ringing removal, compared with MRtrix3's `mrdegibbs`."""

import numpy as np

from benchmarks.diffusion import implementations
from benchmarks.harness import BenchmarkRow, measure_cost
from bids_app.diffusion.unringing import remove_gibbs_ringing
from bids_app.imaging.volume import Volume
from bids_app.io.images import open_series, write_volume

VOLUME_COUNT = 8


def run_benchmark(directory):
    image = open_series(implementations.find_dwi_series("philips_dwi32")[0].image.path)
    raw = image.read(0, VOLUME_COUNT)
    write_volume(directory / "raw.nii", Volume(np.moveaxis(raw, 0, 3), image.voxel_to_world))
    peer_cost = implementations.run_mrtrix(
        "mrdegibbs", directory / "raw.nii", directory / "out.nii"
    )
    expected, corrected = open_series(directory / "out.nii").read(0, VOLUME_COUNT), raw.copy()
    _, cost = measure_cost(lambda: remove_gibbs_ringing(corrected, 2, implementations.CPU))
    head = raw[0] > raw[0].mean()
    r = np.corrcoef((corrected - raw)[:, head].ravel(), (expected - raw)[:, head].ravel())[0, 1]
    stage = "Gibbs unringing", f"philips_dwi32, {VOLUME_COUNT} volumes"
    yield BenchmarkRow(*stage, "connectomap", cost, f"removed signal: r = {r:.3f} with mrdegibbs")
    yield BenchmarkRow(*stage, "MRtrix3 mrdegibbs", peer_cost)
