"""The figures of docs/methods/diffusion.md: `python -m benchmarks.validation.diffusion [STUDY]`."""

import json
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

from benchmarks.diffusion import bundles, implementations, phantom
from benchmarks.diffusion.implementations import BIDS, CPU
from benchmarks.harness import COMMAND, THREADS, run_command
from benchmarks.large_participant import create_dataset, run_connectomap, write_dwi
from bids_app.diffusion.acquisition import resample_acquisitions
from bids_app.diffusion.coherence import AXIS_TRANSFORMS, check_coherence
from bids_app.diffusion.connectome import ConnectomeAccumulator
from bids_app.diffusion.denoising import denoise_mppca
from bids_app.diffusion.gradients import extract_rotation
from bids_app.diffusion.stopping_map import SEED_FA, build_stopping_map
from bids_app.diffusion.tensor import fit_tensors
from bids_app.diffusion.tracking import build_tracking_field, iterate_streamline_batches
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.io.gradients import read_run
from bids_app.io.scans import DwiScan, FieldMap
from bids_app.workflows.participant.dwi_correction import correct_scan
from bids_app.workflows.participant.dwi_series import read_acquisitions

PEER_SEEDS = {"philips_dwi32": 70_000, "sagittal_dwi": 20_000}


def validate_crossings(directory):
    """The fraction of connecting streamlines that are valid, at an SNR of 20."""
    grid = phantom.make_grid()
    tissue, regions = phantom.make_tissue_and_regions(phantom.make_grid(1.5 * np.eye(3)))
    mask = grid.with_data(phantom.make_tissue_and_regions(grid)[0].data > 0)
    protocols = [(1000, 32)], [(2000, 32)], [(2500, 20)], [(1000, 30), (2500, 60)]
    for shells, denoised in product(protocols, (True, False)):
        table = phantom.make_gradient_table(shells)
        data = phantom.add_rician_noise(
            phantom.simulate_signal(phantom.get_world_points(grid), table), snr=20, seed=1
        )
        if denoised:
            denoise_mppca(data, mask.data, CPU)
        signal = data[:, mask.data].T
        tensors = fit_tensors(signal, table, CPU)
        fibers = implementations.fit_connectomap_fibers(
            implementations.PreparedScan(signal, table, mask, tensors, mask)
        )
        seed_mask = (tensors.fa >= SEED_FA) & fibers.fractions.any(axis=1)
        field = build_tracking_field(
            mask, fibers, seed_mask, build_stopping_map(tissue, mask, tensors.fa, fibers), 0
        )
        connectome = ConnectomeAccumulator(regions, np.arange(phantom.REGIONS) + 1)
        for streamlines in iterate_streamline_batches(field, 50_000, THREADS):
            connectome.add_streamlines(streamlines)
        bundles = [int(connectome.counts[pair]) for pair in phantom.TRUE_PAIRS]
        print(
            shells,
            f"{denoised=}",
            f"{phantom.compute_valid_fraction(connectome.counts):.1%} valid",
            bundles,
        )


def validate_bundle_sizes(directory):
    """The error of counts and of weights in the relative sizes of six bundles."""
    for name, truth in {"thick": bundles.BUNDLES, "thin": bundles.THIN_BUNDLES}.items():
        scan, regions = bundles.simulate_scan(truth)
        fibers = implementations.fit_connectomap_fibers(scan)
        field = implementations.fit_connectomap_weights(scan, fibers).field
        connectome = bundles.compute_connectome(field, regions)
        errors = (
            bundles.compute_size_error(m, truth) for m in (connectome.counts, connectome.weights)
        )
        areas = np.array([bundle.area_mm2 for bundle in truth])
        print(
            "{}: counts {:.0%}, weights {:.0%};".format(name, *errors),
            f"weight / true area {(connectome.weights[*bundles.PAIRS] / areas).round(2)}",
        )


def validate_retest(directory, *options, with_t1w=True):
    """Through the command: agreement of xa30's AP and PA series, each without the other."""
    source, study = BIDS / "xa30", directory / "bids"
    (study / "sub-01/ses-AP/anat").mkdir(parents=True)
    shutil.copy(source / "dataset_description.json", study)
    for path in source.glob("sub-01/anat/*") if with_t1w else ():
        shutil.copy(path, study / "sub-01/ses-AP/anat" / path.name.replace("01_", "01_ses-AP_"))
    for session, series in zip(("AP", "PA"), implementations.find_dwi_series("xa30"), strict=True):
        stem = study / f"sub-01/ses-{session}/dwi/sub-01_ses-{session}_dwi"
        stem.parent.mkdir(parents=True)
        for path in (series.image.path, series.bval, series.bvec):
            shutil.copy(path, stem.with_suffix("".join(path.suffixes)))
        metadata = {k: v for k, v in series.image.metadata.items() if not k.startswith("B0Field")}
        stem.with_suffix(".json").write_text(json.dumps(metadata))
    run_command(COMMAND, study, directory / "out", "participant", "--nprocs", THREADS, *options)
    counts, weights, fa = (
        np.array([read_edges(path) for path in sorted(directory.rglob(f"*-{stat}_relmat.tsv"))])
        for stat in ("count", "weight", "meanfa")
    )
    is_finite, is_large = np.isfinite(counts).all(axis=0), (counts >= 100).all(axis=0)
    measures = {
        "log counts": np.log1p(counts[:, is_finite]),
        "log weights": np.log1p(weights * np.nansum(counts) / np.nansum(weights))[:, is_finite],
        "mean FA of edges with 100 streamlines": fa[:, is_large],
    }
    print(*(f"{name}: r {np.corrcoef(x)[0, 1]:.3f}" for name, x in measures.items()), sep="; ")


def read_edges(path):
    """Return the upper triangle of a DK82 matrix."""
    return pd.read_table(path, index_col=0).to_numpy()[np.triu_indices(82, 1)]


def validate_peer_agreement(directory, datasets=tuple(PEER_SEEDS)):
    """Agreement of connectomap's and DIPY's SC with MRtrix3's, for equal signal and seed count."""
    for dataset in datasets:
        scan, seed_count = implementations.prepare_scan(dataset), PEER_SEEDS[dataset]
        regions = implementations.compute_native_atlas(scan, directory)
        implementations.fit_mrtrix_fod(scan, directory)
        lines = implementations.track_with_dipy(
            scan, implementations.fit_dipy_fod(scan), seed_count
        )
        field = implementations.build_connectomap_field(
            scan, implementations.fit_connectomap_fibers(scan)
        )
        reference, _ = implementations.track_with_mrtrix(directory, "iFOD2", seed_count)
        expected = implementations.count_edges(regions, [reference])
        tracks = {
            "connectomap": iterate_streamline_batches(field, seed_count, THREADS),
            "DIPY": [implementations.summarize_streamlines(lines)],
        }
        for name, batches in tracks.items():
            counts = implementations.count_edges(regions, batches)
            log_r = implementations.compute_log_correlation(counts, expected)
            print(
                f"{dataset}, {name}: log r {log_r:.3f},",
                f"r {np.corrcoef(counts, expected)[0, 1]:.3f},",
                f"Spearman {spearmanr(counts, expected).statistic:.3f}",
            )


def validate_gradient_tables(directory):
    """Detection of each of the 24 axis flips and permutations of a real gradient table."""
    for dataset in ("philips_dwi32", "xa30", "sagittal_dwi"):
        run = read_run(implementations.find_dwi_series(dataset)[0])
        (scan,), _ = read_acquisitions([[run]], CPU)
        frame, corrected_count = extract_rotation(scan.mask.voxel_to_world), 0
        transforms = frame @ AXIS_TRANSFORMS @ frame.T
        original, *results = (
            check_coherence(scan.data, scan.mask, run.gradients.rotate(transform), CPU)
            for transform in transforms
        )
        for transform, result in zip(transforms[1:], results, strict=True):
            is_inverted = abs(np.trace(result.best_transform @ transform)) > 2.99
            corrected_count += bool(result.is_incorrect and result.is_conclusive and is_inverted)
        print(
            f"{dataset}: original table confirmed: {original.is_confirmed};",
            f"{corrected_count} of 23 corrected",
        )


def validate_pepolar_correction(directory):
    """The correlation of xa30's AP and PA series, before and after correction."""
    pair = implementations.find_dwi_series("xa30")
    fieldmap = FieldMap("epi", tuple(item.image for item in pair))
    series = tuple(replace(item, fieldmap=fieldmap) for item in pair)
    corrected = correct_scan(DwiScan(name="sub-01", series=series), CPU)
    raw, _ = read_acquisitions([[read_run(item)] for item in pair], CPU)
    without_distortion = [replace(item, distortion=None) for item in corrected.acquisitions]
    points = get_mask_coordinates(compute_epi_mask(corrected.reference))
    stages = {
        "raw": raw,
        "all but distortion": without_distortion,
        "corrected": corrected.acquisitions,
    }
    for name, acquisitions in stages.items():
        measures = []
        for signal, table in (resample_acquisitions([item], points) for item in acquisitions):
            fa = fit_tensors(signal, table, CPU).fa
            measures.append([signal[:, 0], signal[:, 1:].mean(axis=1), fa])
        correlations = (np.corrcoef(ap, pa)[0, 1] for ap, pa in zip(*measures, strict=True))
        print("{}: b = 0 {:.3f}, mean weighted {:.3f}, FA {:.3f}".format(name, *correlations))


def validate_repeatability(directory):
    """Through the command: agreement of two random seeds, and counts against distance."""
    for dataset in ("philips_dwi32", "xa30"):
        output_directory, counts = directory / dataset, []
        for seed in (0, 1):
            options = "--ignore", "func", "--nprocs", THREADS, "--random-seed", seed
            run_command(COMMAND, BIDS / dataset, output_directory, "participant", *options)
            counts.append(read_edges(next(output_directory.rglob("*count_relmat.tsv"))))
        distances = pdist(pd.read_table(output_directory / "atlas-DK82_dseg.tsv")[["x", "y", "z"]])
        finite_mask = np.isfinite(counts[0])
        first, second = np.array(counts)[:, finite_mask]
        rho = spearmanr(first, distances[finite_mask]).statistic
        log_r = implementations.compute_log_correlation(first, second)
        print(f"{dataset}: r {log_r:.4f}, Spearman {rho:.2f}")


def measure_peak_memory(directory):
    """Peak memory for 300 directions at 1.5 mm."""
    study = write_dwi(
        create_dataset(directory / "bids"), implementations.prepare_scan("philips_dwi32"), 300, 1.5
    )
    print(f"{run_connectomap(study, directory / 'out').peak_mb / 1024:.1f} GB")


STUDIES = {
    "memory": measure_peak_memory,
    "crossings": validate_crossings,
    "sizes": validate_bundle_sizes,
    "retest": validate_retest,
    "retest-uncorrected": lambda directory: validate_retest(directory, "--ignore", "fieldmaps"),
    "retest-without-t1w": partial(validate_retest, with_t1w=False),
    "tables": validate_gradient_tables,
    "opposite": validate_pepolar_correction,
    "repeatability": validate_repeatability,
    "agreement": validate_peer_agreement,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            STUDIES[name](Path(temporary_directory))
