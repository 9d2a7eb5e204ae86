"""End-to-end time and memory for inputs of typical and of much larger size.

Each stage's first row has the typical size, so the ratio shows how time scales. Large inputs are
made from real scans, and take 6 GB of temporary files.
"""

import shutil
from itertools import cycle, islice

import numpy as np
import pandas as pd
from scipy.cluster.vq import kmeans2
from scipy.spatial import KDTree

from benchmarks.diffusion import files, implementations, phantom
from benchmarks.harness import COMMAND, THREADS, BenchmarkRow, run_command
from benchmarks.participant_bold import STUDY, TEMPLATE
from bids_app.atlases import find_atlas, load_atlas
from bids_app.imaging.grids import resample_to_voxel_size, unmask_values
from bids_app.imaging.volume import Volume
from bids_app.io.files import write_json
from bids_app.io.images import open_series, read_volume, write_volume
from bids_app.io.series import write_series

T1W, BOLD = "sub-02/anat/sub-02_T1w.nii.gz", "sub-02/func/sub-02_task-oneback_bold.nii.gz"
REPETITION_TIME = 2.0
NOISE_STD = 0.01  # relative to brain intensity; makes every repeated or synthesized volume distinct


def run_connectomap(study, output_directory, *options):
    options = *options, "--nprocs", THREADS, "--device", "cpu"
    return run_command(COMMAND, study, output_directory, "participant", *options)


def create_dataset(directory):
    write_json(directory / "dataset_description.json", {"Name": "Large", "BIDSVersion": "1.10.0"})
    return directory


def write_t1w(study, voxel_mm):
    head = resample_to_voxel_size(read_volume(STUDY / T1W), voxel_mm)
    write_volume(study / T1W, head.with_data(head.data.astype(np.int16)))
    return study


def write_bold(study, volume_count, voxel_mm):
    """Repeat studyforrest's run, as a multiband scan with slice times."""
    series, rng = open_series(STUDY / BOLD), np.random.default_rng(0)
    real = series.read(0, series.volume_count)
    resampled = [
        resample_to_voxel_size(Volume(data, series.voxel_to_world), voxel_mm) for data in real
    ]
    shape, noise_std = resampled[0].data.shape, NOISE_STD * real[0][real[0] > real[0].mean()].mean()
    repeated = islice(cycle(volume.data for volume in resampled), volume_count)
    noisy = (data + noise_std * rng.standard_normal(shape, np.float32) for data in repeated)
    path = study / BOLD.removesuffix(".gz")
    write_series(path, noisy, volume_count, resampled[0], REPETITION_TIME)
    slice_times = np.arange(shape[2]) % 8 * REPETITION_TIME / 8
    write_json(
        path.with_suffix(".json"), {"RepetitionTime": REPETITION_TIME, "SliceTiming": slice_times}
    )
    shutil.copytree(STUDY / "sub-02/anat", study / "sub-02/anat")
    return study


def write_dwi(study, scan, direction_count, voxel_mm):
    """Synthesize a DWI series from a real scan's tensors, with one b = 0 per 15 directions."""
    table = phantom.make_gradient_table([(1000, direction_count)], direction_count // 15)
    tensors = scan.tensors
    unweighted = 1000 * scan.signal[:, 0] / np.median(scan.signal[:, 0])
    volumes, rng = [], np.random.default_rng(0)
    for b_value, direction in zip(table.bvals / 1000, table.directions, strict=True):
        shape = 1 + tensors.fa * (2 * (tensors.axes @ direction) ** 2 - 2 / 3)
        signal = unweighted * np.exp(-b_value * tensors.diffusivity.clip(0) * shape)
        image = resample_to_voxel_size(unmask_values(scan.mask, signal), voxel_mm)
        noise = 1000 * NOISE_STD * rng.standard_normal(image.data.shape, np.float32)
        volumes.append(np.abs(image.data + noise).astype(np.int16))
    stem = study / "sub-02/dwi/sub-02_dwi"
    files.write_series(stem, np.stack(volumes), image.voxel_to_world, table)
    return study


def write_atlas(directory, region_count):
    """Write an atlas that divides DK82's gray matter into compact parcels by k-means."""
    labels = load_atlas(find_atlas("DK82"), TEMPLATE, directory / "cache").labels
    voxels = np.argwhere(labels.data).astype(float)
    centroids = kmeans2(voxels[::20], region_count, minit="points", seed=0)[0]
    parcels = 1 + KDTree(centroids).query(voxels)[1].astype(np.int16)
    path = directory / f"atlas-Fine_space-{TEMPLATE}_dseg.nii.gz"
    write_volume(path, unmask_values(labels.with_data(labels.data > 0), parcels))
    table = pd.DataFrame({"index": np.arange(1, region_count + 1)})
    table["name"] = "parcel" + table["index"].astype(str)
    table.to_csv(directory / "atlas-Fine_dseg.tsv", sep="\t", index=False)
    return path


def benchmark_anatomy(directory):
    for name, voxel_mm in {"connectomap": 1.0, "at 0.7 mm": 0.7}.items():
        study = write_t1w(create_dataset(directory / name), voxel_mm)
        yield BenchmarkRow(
            "Growth: T1w", "1 mm", name, run_connectomap(study, directory / f"{name} out")
        )


def benchmark_bold(directory):
    """Time only the BOLD stage; the T1w is processed beforehand."""
    cases = {
        "connectomap": (150, 3.0, ()),
        "1,500 volumes": (1500, 3.0, ()),
        "1,500 volumes at 2 mm, smoothed": (1500, 2.0, ("--smoothing", 6)),
    }
    run_connectomap(STUDY, directory / "out", "--anat-only")
    for name, (volumes, voxel_mm, options) in cases.items():
        study = write_bold(create_dataset(directory / "study"), volumes, voxel_mm)
        cost = run_connectomap(study, directory / "out", *options)
        yield BenchmarkRow("Growth: BOLD", "150 volumes at 3 mm", name, cost)
        shutil.rmtree(study)


def benchmark_diffusion(directory):
    scan = implementations.prepare_scan("philips_dwi32")
    for name, direction_count in {"connectomap": 30, "300 directions": 300}.items():
        study = write_dwi(create_dataset(directory / name), scan, direction_count, 2.0)
        cost = run_connectomap(study, directory / f"{name} out")
        yield BenchmarkRow("Growth: DWI", "30 directions at 2 mm", name, cost)


def benchmark_atlas(directory):
    studies = {"T1w + BOLD": STUDY, "DWI": implementations.BIDS / "philips_dwi32"}
    atlases = {"connectomap": "DK82", "1,000 regions": write_atlas(directory, 1000)}
    for scans, study in studies.items():
        for name, atlas in atlases.items():
            cost = run_connectomap(study, directory / f"{scans} {name}", "--atlas", atlas)
            yield BenchmarkRow(f"Growth: atlas, {scans}", "82 regions", name, cost)


def run_benchmark(directory):
    for stage in (benchmark_anatomy, benchmark_bold, benchmark_diffusion, benchmark_atlas):
        yield from stage(directory / stage.__name__)
