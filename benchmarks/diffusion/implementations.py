"""One corrected scan, and its fibers and streamlines by connectomap, MRtrix3 and DIPY."""

from dataclasses import dataclass, replace
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from benchmarks.harness import DATA, THREADS, run_command
from bids_app.atlases import find_atlas, load_atlas
from bids_app.diffusion.acquisition import resample_acquisitions
from bids_app.diffusion.connectome import ConnectomeAccumulator
from bids_app.diffusion.fibers import estimate_response, fit_fibers
from bids_app.diffusion.gradients import GradientTable
from bids_app.diffusion.propagation import MAX_STEPS, MIN_STEPS, STEP_MM, TrackingTissue
from bids_app.diffusion.stopping_map import MIN_FA, SEED_FA
from bids_app.diffusion.tensor import TensorFit, fit_tensors
from bids_app.diffusion.tracking import (
    Streamlines,
    build_tracking_field,
    iterate_streamline_batches,
    track_streamlines,
)
from bids_app.diffusion.weighting import compute_fiber_densities, fit_streamline_weights
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.template_fallback import TensorMaps
from bids_app.imaging.volume import Volume
from bids_app.io.files import read_json
from bids_app.io.images import write_volume
from bids_app.io.scans import DwiScan, DwiSeries, ImageFile
from bids_app.io.tractograms import write_tractogram
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import estimate_anatomy_from_epi
from bids_app.workflows.participant.dwi_correction import correct_scan

CPU = torch.device("cpu")
BIDS = DATA / "images" / "bids"
EXTENSIONS = ".json", ".bval", ".bvec"


@dataclass(frozen=True)
class PreparedScan:
    """The (voxels, volumes) signal in `mask`, with its tensors and its b = 0 volume."""

    signal: np.ndarray
    gradients: GradientTable
    mask: Volume
    tensors: TensorFit
    reference: Volume

    @property
    def b0(self):
        return self.signal[:, ~self.gradients.dwi_mask].mean(axis=1)

    @property
    def fa(self):
        return unmask_values(self.mask, self.tensors.fa)

    @property
    def tensor_maps(self):
        return TensorMaps(self.fa, unmask_values(self.mask, self.tensors.diffusivity))

    @property
    def data(self):
        data = np.zeros((*self.mask.data.shape, len(self.gradients)), np.float32)
        data[self.mask.data] = self.signal
        return data


def find_dwi_series(dataset: str) -> list[DwiSeries]:
    """Return the diffusion series of a test dataset."""
    series = []
    for image in sorted((BIDS / dataset).glob("sub-01/dwi/*.nii.gz")):
        sidecar, bval, bvec = (
            image.with_suffix("").with_suffix(extension) for extension in EXTENSIONS
        )
        series.append(DwiSeries(image=ImageFile(image, read_json(sidecar)), bval=bval, bvec=bvec))
    return series


def prepare_scan(dataset: str) -> PreparedScan:
    """Denoise and align a scan, so that every implementation starts from the same signal."""
    corrected = correct_scan(DwiScan(name="sub-01", series=tuple(find_dwi_series(dataset))), CPU)
    brain = compute_epi_mask(corrected.reference)
    mask = unmask_values(
        brain, corrected.acquisitions[0].compute_fov_mask(get_mask_coordinates(brain))
    )
    signal, gradients = resample_acquisitions(corrected.acquisitions, get_mask_coordinates(mask))
    tensors = fit_tensors(signal, gradients, CPU)
    return PreparedScan(signal, gradients, mask, tensors, corrected.reference)


def compute_native_atlas(scan: PreparedScan, directory: Path) -> Volume:
    """Return DK82 in the scan's native space."""
    settings = ParticipantSettings(bids_dir=BIDS, output_dir=directory, device="cpu")
    atlas = load_atlas(
        find_atlas("DK82", None), settings.template, settings.work_directory / "atlases"
    )
    anatomy, _ = estimate_anatomy_from_epi(scan.reference, [atlas], settings, scan.tensor_maps)
    return anatomy.regions["DK82"]


def accumulate_connectome(regions: Volume, batches, region_count=82) -> ConnectomeAccumulator:
    """Assign streamlines to regions, in the same way for all implementations."""
    connectome = ConnectomeAccumulator(regions, np.arange(region_count) + 1)
    for streamlines in batches:
        connectome.add_streamlines(streamlines)
    return connectome


def count_edges(regions: Volume, batches) -> np.ndarray:
    """Return the upper triangle of the DK82 counts."""
    return accumulate_connectome(regions, batches).counts[np.triu_indices(82, 1)]


def compute_log_correlation(counts, reference_counts) -> float:
    """Correlate `log(1 + count)`, with `counts` scaled to the total of `reference_counts`."""
    return np.corrcoef(
        np.log1p(counts * reference_counts.sum() / counts.sum()), np.log1p(reference_counts)
    )[0, 1]


def fit_connectomap_fibers(scan: PreparedScan):
    """Estimate the response and the fibers."""
    response = estimate_response(scan.signal, scan.gradients, scan.tensors)
    return fit_fibers(scan.signal, scan.gradients, response, CPU)


def build_connectomap_field(scan: PreparedScan, fibers, random_seed=0):
    """Return a tracking field whose only stopping criterion is FA, as for the peers."""
    stopping_map = scan.mask.with_data(TrackingTissue.WHITE * (scan.fa.data >= MIN_FA))
    seed_mask = (scan.tensors.fa >= SEED_FA) & fibers.fractions.any(axis=1)
    return build_tracking_field(
        scan.mask, fibers, seed_mask, stopping_map, random_seed, scan.tensors.fa
    )


def fit_connectomap_weights(scan: PreparedScan, fibers):
    """Fit streamline weights in the voxels that `build_connectomap_field` tracks through."""
    densities = compute_fiber_densities(fibers, scan.b0, scan.tensors)
    densities[scan.tensors.fa < MIN_FA] = 0
    field = build_connectomap_field(scan, fibers)
    return fit_streamline_weights(field, scan.mask, densities, THREADS)


def run_mrtrix(program, *arguments):
    """Run an MRtrix3 command, and return its cost."""
    return run_command(program, *arguments, "-quiet", "-force", "-nthreads", THREADS)


def fit_mrtrix_fod(scan: PreparedScan, directory: Path):
    """Write the scan and its `fod.mif`. Returns the cost of `dwi2fod` alone."""
    fa = scan.fa.data
    images = {
        "dwi": scan.data,
        "mask": scan.mask.data,
        "seeds": fa >= SEED_FA,
        "white": fa >= MIN_FA,
        "candidates": fa >= np.quantile(scan.tensors.fa, 0.98),
    }
    for name, data in images.items():
        write_volume(directory / f"{name}.nii", scan.mask.with_data(data))
    np.savetxt(
        directory / "dwi.b", np.column_stack([scan.gradients.directions, scan.gradients.bvals])
    )
    inputs = directory / "dwi.nii", directory / "response.txt"
    table = "-grad", directory / "dwi.b"
    candidates = "-mask", directory / "candidates.nii"
    run_mrtrix("dwi2response", "tournier", *inputs, *table, *candidates, "-scratch", directory)
    mask = "-mask", directory / "mask.nii"
    return run_mrtrix("dwi2fod", "csd", *inputs, directory / "fod.mif", *table, *mask)


def track_with_mrtrix(directory: Path, algorithm: str, seed_count: int):
    """Track from `fod.mif`. Returns the streamlines and the cost."""
    tracks = directory / f"{algorithm}.tck"
    cost = run_mrtrix(
        *("tckgen", directory / "fod.mif", tracks, "-algorithm", algorithm),
        *("-seed_image", directory / "seeds.nii", "-mask", directory / "white.nii"),
        *("-seeds", seed_count, "-select", 0),
        *("-minlength", MIN_STEPS * STEP_MM, "-maxlength", MAX_STEPS * STEP_MM),
    )
    return summarize_streamlines(nib.streamlines.load(tracks).streamlines), cost


def weight_with_mrtrix(field, seed_count: int, directory: Path):
    """Fit `field`'s streamlines to `fod.mif` by `tcksift2`. Returns their batches and its cost."""
    tracks, weights = directory / "tracks.tck", directory / "weights.txt"
    batches = iterate_streamline_batches(field, seed_count, THREADS, keep_points=True)
    write_tractogram(tracks, (batch.points for batch in batches))
    mask = "-proc_mask", directory / "white.nii"
    cost = run_mrtrix("tcksift2", tracks, directory / "fod.mif", weights, *mask)
    streamlines = track_streamlines(field, np.arange(seed_count), seed_count)
    return [replace(streamlines, weights=np.loadtxt(weights))], cost


def fit_dipy_fod(scan: PreparedScan):
    """Return DIPY's FODs in the tracking mask, as SH coefficients along the voxel axes."""
    from dipy.core.gradients import gradient_table
    from dipy.reconst.csdeconv import ConstrainedSphericalDeconvModel, response_from_mask_ssst

    voxel_bvecs = scan.gradients.directions @ scan.mask.voxel_to_world[:3, :3] / scan.mask.voxel_mm
    voxel_bvecs /= np.linalg.norm(voxel_bvecs, axis=1, keepdims=True).clip(0.5)
    table = gradient_table(scan.gradients.bvals, bvecs=voxel_bvecs)
    fa, data = scan.fa.data, scan.data
    response, _ = response_from_mask_ssst(table, data, (fa > 0.7) & (fa < 0.95))
    model = ConstrainedSphericalDeconvModel(table, response, sh_order_max=6)
    return model.fit(data, mask=fa >= MIN_FA).shm_coeff


def track_with_dipy(scan: PreparedScan, harmonics, seed_count: int):
    """Return a list of DIPY's probabilistic streamlines."""
    from dipy.tracking.stopping_criterion import BinaryStoppingCriterion
    from dipy.tracking.tracker import probabilistic_tracking
    from dipy.tracking.utils import random_seeds_from_mask

    fa, affine = scan.fa.data, scan.mask.voxel_to_world
    points = random_seeds_from_mask(
        fa >= SEED_FA, affine, seeds_count=seed_count, seed_count_per_voxel=False, random_seed=0
    )
    streamlines = probabilistic_tracking(
        points,
        BinaryStoppingCriterion((fa >= MIN_FA).astype(np.uint8)),
        affine,
        sh=harmonics,
        min_len=MIN_STEPS * STEP_MM,
        max_len=MAX_STEPS * STEP_MM,
        step_size=STEP_MM,
        max_angle=30,
        nbr_threads=THREADS,
        random_seed=1,
    )
    return list(streamlines)


def summarize_streamlines(streamlines) -> Streamlines:
    """Reduce a peer's streamlines to their endpoints and their lengths in steps of `STEP_MM`."""
    endpoints = np.array([streamline[[0, -1]] for streamline in streamlines], np.float32)
    lengths = [
        np.linalg.norm(np.diff(streamline, axis=0), axis=1).sum() for streamline in streamlines
    ]
    steps = np.rint(np.divide(lengths, STEP_MM)).astype(int)
    return Streamlines(endpoints, steps, mean_fa=np.zeros(len(steps)), weights=np.ones(len(steps)))
