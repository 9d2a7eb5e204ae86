"""Tests of the diffusion workflow on real scans."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

from benchmarks.diffusion.files import make_dwi_scan
from bids_app.atlases import find_atlas, load_atlas
from bids_app.diffusion.acquisition import resample_acquisitions
from bids_app.diffusion.tensor import fit_tensors
from bids_app.imaging.grids import get_mask_coordinates, unmask_values
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.template_fallback import TensorMaps
from bids_app.io.files import read_json
from bids_app.io.scans import DwiSeries, FieldMap, ImageFile
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import estimate_anatomy_from_epi
from bids_app.workflows.participant.dwi_correction import correct_scan
from tests.commands import build_command, run_command

CPU = torch.device("cpu")
# Template coordinates (mm) and fiber directions of known tracts.
TRACTS = {
    "body of the corpus callosum": ([0, -8, 25], [1, 0, 0]),
    "left internal capsule": ([-24, -18, 12], [-0.2, 0, 1]),
    "right internal capsule": ([24, -18, 12], [0.2, 0, 1]),
    "left forceps minor": ([-13, 34, 4], [-0.7, 0.7, 0]),
    "right forceps minor": ([13, 34, 4], [0.7, 0.7, 0]),
}


def iterate_series(real_data, dataset):
    for image in sorted((real_data / "images/bids" / dataset).glob("sub-01/dwi/*.nii.gz")):
        stem = image.with_suffix("")
        image_file = ImageFile(image, read_json(stem.with_suffix(".json")))
        yield DwiSeries(
            image=image_file, bval=stem.with_suffix(".bval"), bvec=stem.with_suffix(".bvec")
        )


@pytest.mark.parametrize("dataset", ["xa30", "philips_dwi32"])
def test_process_dwi_real_scan_sc_is_symmetric_and_decreases_with_distance(
    real_data, tmp_path, dataset
):
    options = "--ignore", "func", "--streamlines", 200_000, "--nprocs", 1
    run_command(
        *build_command(real_data / "images/bids" / dataset, tmp_path, "participant", *options)
    )
    (path,) = tmp_path.glob("sub-01/dwi/*stat-count_relmat.tsv")
    counts = pd.read_table(path, index_col="Node").to_numpy()
    np.testing.assert_array_equal(counts, counts.T)
    assert np.mean(np.nansum(counts, axis=1) > 0) > 0.9
    distances = pdist(pd.read_table(tmp_path / "atlas-DK82_dseg.tsv")[["x", "y", "z"]])
    edges = counts[np.triu_indices(82, 1)]
    assert spearmanr(edges, distances, nan_policy="omit").statistic < -0.35


def test_correct_scan_real_pepolar_pair_improves_fa_agreement(real_data):
    pair = list(iterate_series(real_data, "xa30"))
    fieldmap = FieldMap("epi", tuple(series.image for series in pair))
    corrected = correct_scan(
        make_dwi_scan(*(replace(series, fieldmap=fieldmap) for series in pair)), CPU
    )
    points = get_mask_coordinates(compute_epi_mask(corrected.reference))

    def correlate_fa(acquisitions):  # the field was fitted to b = 0 alone
        fa = [
            fit_tensors(*resample_acquisitions([acquisition], points), CPU).fa
            for acquisition in acquisitions
        ]
        return np.corrcoef(fa)[0, 1]

    before = correlate_fa(
        replace(acquisition, distortion=None) for acquisition in corrected.acquisitions
    )
    assert correlate_fa(corrected.acquisitions) > max(0.9, before + 0.1)


def test_correct_scan_sagittal_scan_recovers_known_tract_directions(real_data, tmp_path):
    corrected = correct_scan(make_dwi_scan(*iterate_series(real_data, "sagittal_dwi")), CPU)
    assert "Gradient table" in [
        check.name for check in corrected.result.checks
    ]  # bvecs are unchanged
    settings = ParticipantSettings(bids_dir=tmp_path, output_dir=tmp_path, device="cpu")
    atlas = load_atlas(find_atlas("DK82", None), settings.template, tmp_path)
    mask = compute_epi_mask(corrected.reference)
    fit = fit_tensors(
        *resample_acquisitions(corrected.acquisitions, get_mask_coordinates(mask)), CPU
    )
    maps = TensorMaps(unmask_values(mask, fit.fa), unmask_values(mask, fit.diffusivity))
    anatomy, _ = estimate_anatomy_from_epi(corrected.reference, [atlas], settings, maps)
    to_scan = anatomy.normalization
    offsets = torch.cartesian_prod(*[torch.tensor([-2.0, 0, 2])] * 3)
    for name, (position, direction) in TRACTS.items():
        position, direction = torch.tensor([position, direction], dtype=torch.float32)
        signal, table = resample_acquisitions(
            corrected.acquisitions, to_scan.map_from_template(position + offsets)
        )
        tensors = fit_tensors(signal, table, CPU)
        end, start = to_scan.map_from_template(
            torch.stack([position + 8 * direction, position - 8 * direction])
        )
        expected = torch.nn.functional.normalize(end - start, dim=0).numpy()
        alignment = np.average(np.abs(tensors.axes @ expected), weights=tensors.fa**2)
        assert alignment > np.cos(np.radians(30)), name
