"""One diffusion participant end to end, compared with a pipeline of MRtrix3 and ANTs.

The pipeline receives the atlas in native space, corrects neither eddy currents nor distortion, and
writes no report. Its 100,000 seeds are 1/80 of connectomap's default, which has a separate row.
"""

import numpy as np
import pandas as pd
from scipy.ndimage import center_of_mass
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

from benchmarks.diffusion import implementations
from benchmarks.diffusion.implementations import run_mrtrix
from benchmarks.harness import COMMAND, THREADS, BenchmarkRow, measure_cost, run_command, run_peer
from bids_app.io.images import write_volume

DATASET = "philips_dwi32"
SEED_COUNT = 100_000


def run_connectomap(output_directory, *options):
    """Run the command. Returns its counts and its cost."""
    arguments = (
        implementations.BIDS / DATASET,
        output_directory,
        "participant",
        "--nprocs",
        THREADS,
        *options,
    )
    cost = run_command(COMMAND, *arguments, "--device", "cpu")
    return pd.read_table(
        next(output_directory.rglob("*count_relmat.tsv")), index_col=0
    ).to_numpy(), cost


def correct_with_peers(directory):
    """Write `dwi.mif` and `mask.nii`, corrected for noise, ringing, motion and the bias field."""
    (series,) = implementations.find_dwi_series(DATASET)
    mask, denoised, unrung, aligned, b0, bias, unbiased = (
        directory / f"{name}.nii"
        for name in ("mask", "denoised", "unrung", "aligned", "b0", "bias", "unbiased")
    )
    table = "-fslgrad", series.bvec, series.bval
    run_mrtrix("dwi2mask", series.image.path, mask, *table)
    run_mrtrix("dwidenoise", series.image.path, denoised, "-mask", mask)
    run_mrtrix("mrdegibbs", denoised, unrung)
    run_peer("dwi_motion", unrung, aligned)
    run_mrtrix("mrconvert", aligned, b0, "-coord", 3, 0, "-axes", "0,1,2")
    run_peer("n4", b0, mask, bias)
    run_mrtrix("mrcalc", aligned, bias, "-divide", unbiased)
    run_mrtrix("mrconvert", unbiased, directory / "dwi.mif", *table)


def run_mrtrix_pipeline(directory):
    """Compute counts, SIFT2 weights and mean FA from the raw series. Returns the counts."""
    correct_with_peers(directory)
    dwi, tensor, fa, seeds, fod = (
        directory / f"{name}.mif" for name in ("dwi", "tensor", "fa", "seeds", "fod")
    )
    response, weights, mean_fa = (
        directory / f"{name}.txt" for name in ("response", "weights", "fa")
    )
    mask, tracks = directory / "mask.nii", directory / "tracks.tck"
    run_mrtrix("dwi2tensor", dwi, tensor, "-mask", mask)
    run_mrtrix("tensor2metric", tensor, "-fa", fa)
    run_mrtrix("mrthreshold", fa, seeds, "-abs", implementations.SEED_FA)
    run_mrtrix("dwi2response", "tournier", dwi, response, "-mask", mask, "-scratch", directory)
    run_mrtrix("dwi2fod", "csd", dwi, response, fod, "-mask", mask)
    seeding = "-seed_image", seeds, "-seeds", SEED_COUNT, "-select", 0
    run_mrtrix("tckgen", fod, tracks, "-mask", mask, *seeding)
    run_mrtrix("tcksift2", tracks, fod, weights)
    run_mrtrix("tcksample", tracks, fa, mean_fa, "-stat_tck", "mean")
    measures = {
        "count": (),
        "weight": ("-tck_weights_in", weights),
        "meanfa": ("-scale_file", mean_fa, "-stat_edge", "mean"),
    }
    for name, options in measures.items():
        paths = tracks, directory / "regions.nii", directory / f"{name}.csv"
        run_mrtrix("tck2connectome", *paths, "-symmetric", "-zero_diagonal", *options)
    return np.loadtxt(directory / "count.csv", delimiter=",")


def run_benchmark(directory):
    regions = implementations.compute_native_atlas(implementations.prepare_scan(DATASET), directory)
    write_volume(directory / "regions.nii", regions)
    centroids = center_of_mass(regions.data > 0, regions.data, range(1, 83))
    distances = pdist(centroids * regions.voxel_mm)

    def build_row(name, counts, cost):
        rho = spearmanr(counts[np.triu_indices(82, 1)], distances, nan_policy="omit").statistic
        accuracy = f"counts against distance: Spearman {rho:.2f}"
        return BenchmarkRow("A whole participant (DWI)", DATASET, name, cost, accuracy)

    run_connectomap(directory / "compiling", "--streamlines", 1000)
    yield build_row(
        "connectomap", *run_connectomap(directory / "same", "--streamlines", SEED_COUNT)
    )
    yield build_row("connectomap, default seeds", *run_connectomap(directory / "default"))
    yield build_row(
        "MRtrix3 and ANTs chained", *measure_cost(lambda: run_mrtrix_pipeline(directory))
    )
