"""Anatomical images that are not a conventional T1w: MP2RAGE's UNIT1, and a misnamed T2w."""

import numpy as np

from benchmarks.validation import heads
from bids_app.demo.phantom import build_phantom, load_dk82
from bids_app.io.images import read_volume, write_volume
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.scans import AnatScan, ImageFile
from bids_app.qc.checks import QCStatus
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import process_anatomy


def run_anatomy(directory, image, suffix, mask=None, **options):
    path, mask_path = directory / f"sub-01_{suffix}.nii", directory / "mask.nii"
    write_volume(path, image.with_data(image.data.astype(np.float32)))
    if mask:
        write_volume(mask_path, mask)
    scan = AnatScan(name="sub-01", t1w=ImageFile(path, {}), brain_mask=mask_path if mask else None)
    settings = ParticipantSettings(bids_dir=directory, output_dir=directory, **options)
    writer = DerivativeWriter(directory, "anat", scan.name)
    return process_anatomy(scan, [load_dk82()], settings, writer), writer


def test_process_anatomy_t2w_contrast_is_named(tmp_path):
    head = build_phantom()
    t2w = head.t1w.with_data(2500 * head.csf.data + 1200 * head.gray.data + 800 * head.white.data)
    mask = t2w.with_data(head.gray.data + head.white.data + (head.csf.data > 0.9) > 0)
    result, _ = run_anatomy(tmp_path, t2w, "T1w", mask, registration="affine")
    assert result.status == QCStatus.FAIL
    assert "T1-weighted contrast" in result.checks[0].reason
    assert "T2w" in result.checks[0].reason


def test_process_anatomy_unit1_with_noisy_background_matches_freesurfer(real_data, tmp_path):
    head, labels = heads.downsample_head(*heads.read_head(real_data, "aomic0002"))
    t1w = head.data / np.median(head.data[np.isin(labels.data, heads.WHITE_MATTER)])
    density = np.where(labels.data > 0, 1, np.interp(t1w, [0.1, 0.25], [0, 1]))
    real, imaginary = np.random.default_rng(0).normal(0, 0.02, (2, 2, *t1w.shape))
    # On the scale from -0.5 to 0.5, CSF is near the minimum, gray matter -0.13 and white 0.26.
    expected = np.clip(0.95 * (t1w - 0.2), 0.02, 0.98) - 0.5
    inversions = density * np.tan(np.arcsin(2 * expected) / 2), density
    first, second = np.stack(inversions) + real + 1j * imaginary
    # The MP2RAGE ratio turns air and bone into noise that spans the whole intensity range.
    uniform = (first * second.conj()).real / (abs(first) ** 2 + abs(second) ** 2)
    result, writer = run_anatomy(tmp_path, head.with_data(4095 * (uniform + 0.5)), "UNIT1")
    regions = read_volume(writer.get_path(OutputSuffix.REGIONS, atlas="DK82"))
    dice = heads.compute_mean_dice(regions.data, labels.data)
    assert result.status == QCStatus.PASS
    assert dice > 0.7
