"""The bias field of a diffusion scan, compared with N4 as MRtrix3's `dwibiascorrect` runs it."""

import numpy as np

from benchmarks.diffusion import implementations
from benchmarks.harness import BenchmarkRow, measure_cost, run_peer
from bids_app.diffusion.bias import estimate_bias_field
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.io.images import read_volume, write_volume

WHITE_FA = 0.35


def run_benchmark(directory):
    scan = implementations.prepare_scan("philips_dwi32")
    points = get_mask_coordinates(scan.mask).numpy()
    points = (points - points.mean(axis=0)) / 70
    planted = np.exp(0.5 * (points**2).sum(axis=1) + 0.2 * points[:, 0])  # as of a receive array

    def run_connectomap(b0):
        return measure_cost(lambda: estimate_bias_field(b0, scan.tensors, scan.mask))

    def run_n4(b0):
        paths = [directory / f"{name}.nii" for name in ("b0", "mask", "field")]
        write_volume(paths[0], unmask_values(scan.mask, b0))
        write_volume(paths[1], scan.mask)
        cost = run_peer("n4", *paths)
        return read_volume(paths[2]).data[scan.mask.data], cost

    for name, estimate in {"connectomap": run_connectomap, "ANTs N4": run_n4}.items():
        (field, cost), (second_field, _) = estimate(scan.b0), estimate(scan.b0 * planted)
        low, median, high = np.percentile(
            (scan.b0 / field)[scan.tensors.fa > WHITE_FA], [25, 50, 75]
        )
        error = np.log(second_field / field / planted).std()
        accuracy = (
            f"white matter's IQR {(high - low) / median:.1%}; {error:.1%} remains of a planted "
            f"field of {np.log(planted).std():.0%}"
        )
        yield BenchmarkRow("DWI bias field", "philips_dwi32", name, cost, accuracy)
