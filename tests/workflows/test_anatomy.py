"""The anatomical stage on real heads, compared with FreeSurfer, and its fallback without a T1w."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import nibabel as nib
import nitransforms as nt
import numpy as np
import pytest
import torch

from benchmarks.validation import heads
from bids_app.atlases import find_atlas, load_atlas, load_template
from bids_app.atlases.templates import MNI_6, MNI_2009C
from bids_app.errors import UnusableDataError
from bids_app.imaging.grids import (
    crop_to_mask,
    get_mask_coordinates,
    resample_to_voxel_size,
    restore_grid,
)
from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.segmentation.regions import resample_labels
from bids_app.imaging.template_fallback import TensorMaps, apply_lesion_mask
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.volume import Volume
from bids_app.io.images import open_series, read_volume, write_volume
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.scans import AnatScan, ImageFile
from bids_app.qc.checks import QCStatus, StageResult
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import (
    build_template_anatomy,
    estimate_anatomy_from_epi,
    load_anatomy,
    process_anatomy,
)
from tests.imaging import brains


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("anatomy")
    return ParticipantSettings(bids_dir=directory, output_dir=directory, device="cpu")


@pytest.fixture(scope="module")
def dk82(settings):
    return load_atlas(find_atlas("DK82"), MNI_2009C, settings.work_directory / "atlases")


@dataclass
class AnatomyOutputs:
    stage_result: StageResult
    writer: DerivativeWriter

    def read_output(self, output):
        return read_volume(self.writer.get_path(output, atlas="DK82"))

    def compute_dice(self, labels):
        return heads.compute_mean_dice(self.read_output(OutputSuffix.REGIONS).data, labels.data)


@pytest.fixture(scope="module")
def run_anatomy(tmp_path_factory, settings, dk82):
    """Run the stage on volumes or paths. Passing `mask` skips brain extraction."""

    def run_stage(t1w, mask=None, lesion=None, raw_t1w=None, **options):
        directory = tmp_path_factory.mktemp("participant")

        def write_input(image, name):
            if image is None or isinstance(image, Path):
                return image
            write_volume(directory / name, image)
            return directory / name

        scan = AnatScan(
            name="sub-01",
            t1w=ImageFile(write_input(t1w, "T1w.nii"), {}),
            brain_mask=write_input(mask, "mask.nii"),
            lesion=write_input(lesion, "lesion.nii"),
            lesion_t1w=write_input(raw_t1w, "raw.nii"),
        )
        writer = DerivativeWriter(directory, "anat", scan.name)
        return AnatomyOutputs(
            process_anatomy(scan, [dk82], replace(settings, **options), writer), writer
        )

    return run_stage


@pytest.fixture(scope="module")
def processed_1mm(real_data, run_anatomy):
    head, labels = heads.read_head(real_data, "mneecog")
    return head, labels, run_anatomy(head)


@pytest.fixture(scope="module")
def head_2mm(real_data):
    """A head at 2 mm, its labels, and its skull-stripped image."""
    head, labels = heads.downsample_head(*heads.read_head(real_data, "aomic0002"))
    return head, labels, heads.strip_skull(head, labels)[0]


@pytest.fixture(scope="module")
def affine_outputs(head_2mm, run_anatomy):
    return run_anatomy(head_2mm[0], mask=head_2mm[2], registration="affine")


def test_process_anatomy_real_head_regions_match_freesurfer(processed_1mm, dk82, settings):
    head, labels, outputs = processed_1mm
    anatomy = load_anatomy(outputs.writer, [dk82], settings)
    points = anatomy.normalization.map_to_template(get_mask_coordinates(anatomy.mask))
    warped = restore_grid(resample_labels(dk82.labels, anatomy.mask, points), head)
    assert outputs.stage_result.status == QCStatus.PASS
    assert heads.compute_mean_dice(warped.data, labels.data) >= 0.63
    assert outputs.compute_dice(labels) >= 0.74


def test_process_anatomy_real_head_mask_and_tissue_match_freesurfer(processed_1mm):
    _, labels, outputs = processed_1mm
    tissue = outputs.read_output(OutputSuffix.TISSUE).data
    assert outputs.read_output(OutputSuffix.BRAIN_MASK).data[labels.data > 0].mean() > 0.995
    assert min(heads.compute_tissue_dice(tissue, labels.data)) > 0.82
    assert (tissue[np.isin(labels.data, [10, 49])] == Tissue.GRAY).mean() > 0.75  # the thalami
    assert (tissue[np.isin(labels.data, [4, 43])] == Tissue.CSF).mean() > 0.85  # the ventricles
    assert outputs.stage_result.metrics["white_ml"] == pytest.approx(
        (tissue == 3).sum() / 1000, 1e-3
    )


def test_load_anatomy_outputs_on_input_grid_round_trip(processed_1mm, dk82, settings):
    head, _, outputs = processed_1mm
    anatomy = load_anatomy(outputs.writer, [dk82], settings)
    for output, loaded in [
        (OutputSuffix.T1W, anatomy.brain),
        (OutputSuffix.BRAIN_MASK, anatomy.mask),
        (OutputSuffix.TISSUE, anatomy.tissue),
        (OutputSuffix.REGIONS, anatomy.regions["DK82"]),
    ]:
        written = outputs.read_output(output)
        np.testing.assert_allclose(written.voxel_to_world, head.voxel_to_world, atol=1e-4)
        np.testing.assert_array_equal(restore_grid(loaded, head).data, written.data)


def test_process_anatomy_warps_are_inverse_and_do_not_fold(processed_1mm, dk82, settings):
    anatomy = load_anatomy(processed_1mm[2].writer, [dk82], settings)
    to_template, from_template = (
        anatomy.normalization.map_to_template,
        anatomy.normalization.map_from_template,
    )
    for map_points, space in [(to_template, anatomy.mask), (from_template, dk82.labels)]:
        grid = resample_to_voxel_size(space, 1.5)
        jacobians = torch.stack(
            torch.gradient(map_points(build_world_grid(grid)), dim=(0, 1, 2)), -1
        )
        assert torch.det(jacobians).min() > 0
    points = get_mask_coordinates(anatomy.mask)[::50]
    assert (from_template(to_template(points)) - points).norm(dim=1).quantile(0.99) < 0.5


@pytest.mark.filterwarnings("ignore:Reference space not set")
def test_process_anatomy_transform_is_applicable_by_nitransforms(processed_1mm, dk82):
    _, labels, outputs = processed_1mm
    transform = nt.manip.load(
        outputs.writer.get_path(OutputSuffix.FROM_TEMPLATE, space=MNI_2009C), fmt="h5"
    )
    left_thalamus = get_mask_coordinates(labels.with_data(labels.data == 10))
    points = torch.as_tensor(transform.map(left_thalamus.numpy()), dtype=torch.float32)
    actual = (
        sample_volume(dk82.labels, points, "nearest") == dk82.names.index("L_thalamusproper") + 1
    )
    assert actual.float().mean() > 0.7


def test_process_anatomy_normalized_t1w_matches_template(processed_1mm):
    written = read_volume(
        processed_1mm[2].writer.get_path(OutputSuffix.T1W_IN_TEMPLATE, space=MNI_2009C)
    )
    template = load_template(MNI_2009C)
    in_brain = template.data > 0
    np.testing.assert_array_equal(written.voxel_to_world, template.voxel_to_world)
    assert np.corrcoef(written.data[in_brain], template.data[in_brain])[0, 1] > 0.8


def test_process_anatomy_plot_data_is_defaced(processed_1mm):
    plot_data = processed_1mm[2].stage_result.plot_data
    assert all(np.isfinite(slices).all() for slices in plot_data.values())
    assert 1 < (plot_data["head"] > 0).sum() / plot_data["mask"].sum() < 1.3


def test_process_anatomy_rotated_shifted_biased_head_passes(real_data, run_anatomy):
    pair = heads.downsample_head(
        *heads.rotate_head(*heads.read_head(real_data, "aomic0001"), "x", 30)
    )
    head, labels = heads.shift_origin(*heads.add_bias_field(*pair))
    outputs = run_anatomy(head)
    assert outputs.stage_result.status == QCStatus.PASS
    assert outputs.compute_dice(labels) >= 0.66


def test_process_anatomy_skull_stripped_thick_slices_passes(head_2mm, run_anatomy):
    head, labels = heads.downsample_head(head_2mm[2], head_2mm[1], (1, 2, 1))
    outputs = run_anatomy(head)
    assert outputs.stage_result.status == QCStatus.PASS
    assert outputs.compute_dice(labels) >= 0.62


def test_process_anatomy_real_bias_field_gives_similar_regions(real_data, run_anatomy):
    biased = run_anatomy(real_data / "images/heads/xa30_strongbias_T1w.nii.gz")
    unbiased = run_anatomy(
        real_data / "images/bids/xa30/sub-01/anat/sub-01_T1w.nii.gz",
        mask=biased.writer.get_path(OutputSuffix.BRAIN_MASK),
    )
    first, second = (
        outputs.read_output(OutputSuffix.REGIONS).data for outputs in (biased, unbiased)
    )
    assert biased.stage_result.status == QCStatus.PASS
    assert (first == second)[second > 0].mean() > 0.85


def test_process_anatomy_affine_registration_writes_no_warp(
    head_2mm, affine_outputs, dk82, settings
):
    assert affine_outputs.stage_result.status == QCStatus.PASS
    assert affine_outputs.compute_dice(head_2mm[1]) > 0.6
    assert (
        load_anatomy(affine_outputs.writer, [dk82], settings).normalization.warp_to_template is None
    )


def test_process_anatomy_other_orientation_and_format_give_same_regions(
    head_2mm, affine_outputs, run_anatomy, tmp_path
):
    head, _, brain = head_2mm
    data = np.where(head.data == 0, np.nan, head.data)
    image = nib.Nifti2Image(data, head.voxel_to_world).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nib.Nifti2Image(image.get_fdata()[..., None], image.affine).to_filename(tmp_path / "a.nii.gz")
    other = run_anatomy(tmp_path / "a.nii.gz", mask=brain, registration="affine")
    expected = affine_outputs.read_output(OutputSuffix.REGIONS)
    actual = sample_volume(
        other.read_output(OutputSuffix.REGIONS), build_world_grid(expected), "nearest"
    ).numpy()
    assert (actual == expected.data)[expected.data > 0].mean() > 0.995


def test_process_anatomy_lesion_is_excluded_from_regions(head_2mm, run_anatomy, dk82):
    head, labels, brain = head_2mm
    center = get_mask_coordinates(labels.with_data(labels.data == 1035)).mean(0)  # the left insula
    lesion = ((build_world_grid(head) - center).norm(dim=-1) < 25).numpy() & (labels.data > 0)
    lesioned = head.with_data(np.where(lesion, np.float32(5), head.data))
    outputs = run_anatomy(
        lesioned, mask=brain, lesion=crop_to_mask(head.with_data(lesion), lesion, 4)
    )
    regions = outputs.read_output(OutputSuffix.REGIONS).data
    assert not regions[lesion].any()
    assert [check.status for check in outputs.stage_result.checks] == [
        QCStatus.PASS,
        QCStatus.CHECK,
        QCStatus.PASS,
    ]
    assert "L_insula" in outputs.stage_result.checks[1].reason
    assert (regions == heads.to_dk82(labels.data))[(labels.data > 1000) & ~lesion].mean() > 0.68


def test_process_anatomy_realigned_t1w_transforms_lesion(head_2mm, run_anatomy, dk82, settings):
    head, labels, brain = head_2mm
    lesion, transform = (
        labels.with_data(labels.data == 10),
        brains.make_affine((15, -5, 5), (5, 20, -30)),
    )
    moved, mask = (
        brains.transform_header(head, transform),
        brains.transform_header(brain, transform),
    )
    outputs = run_anatomy(moved, mask=mask, lesion=lesion, raw_t1w=head, registration="affine")
    excluded = (outputs.read_output(OutputSuffix.BRAIN_MASK).data > 0) & (
        outputs.read_output(OutputSuffix.TISSUE).data == 0
    )
    assert (excluded != lesion.data).sum() < 0.02 * lesion.data.sum()

    participant = load_anatomy(outputs.writer, [dk82], settings)
    regions = apply_lesion_mask(
        build_template_anatomy(MNI_2009C, [dk82], settings), participant
    ).regions["DK82"]
    removed_names = dk82.table["name"][~np.isin(dk82.indices, regions.data)]
    assert removed_names.tolist() == ["L_thalamusproper"]


def test_process_anatomy_inverted_or_displaced_lesion_raises(head_2mm, run_anatomy):
    head, labels, brain = head_2mm
    lesion = head.with_data(labels.data == 1024)
    for invalid_mask in (
        lesion.with_data(~lesion.data),
        brains.transform_header(lesion, brains.make_affine(shift=(0, 0, 99))),
    ):
        with pytest.raises(UnusableDataError, match=r"lesion\.nii covers most"):
            run_anatomy(head, mask=brain, lesion=invalid_mask)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[::-1, ::-1],
        lambda data: np.random.default_rng(0).uniform(1, 100, data.shape) * (data > 0),
    ],
    ids=["upside down", "noise"],
)
def test_process_anatomy_failed_registration_writes_no_output(head_2mm, run_anatomy, corrupt):
    brain = head_2mm[2].with_data(corrupt(head_2mm[2].data))
    outputs = run_anatomy(brain, mask=brain)
    assert outputs.stage_result.status == QCStatus.FAIL
    assert outputs.writer.output_paths == []
    assert outputs.stage_result.plot_data["normalised"].any()


@pytest.mark.usefixtures("gpu")
def test_process_anatomy_cuda_matches_cpu(head_2mm, run_anatomy, affine_outputs):
    outputs = run_anatomy(head_2mm[0], mask=head_2mm[2], registration="affine", device="cuda")
    assert outputs.compute_dice(head_2mm[1]) == pytest.approx(
        affine_outputs.compute_dice(head_2mm[1]), abs=0.005
    )


def test_process_anatomy_blank_image_raises(run_anatomy):
    with pytest.raises(UnusableDataError, match=r"No brain was found in .*T1w\.nii"):
        run_anatomy(Volume(np.zeros((100, 100, 100), np.float32), np.diag([2.0, 2, 2, 1])))


@cache
def read_bold_reference(data):
    path = data / "images/bids/studyforrest/sub-02/func/sub-02_task-oneback_bold.nii.gz"
    series = open_series(path)
    return Volume(series.read(0, 4).mean(0), series.voxel_to_world)


def test_estimate_anatomy_from_epi_rotated_slab_gives_same_normalization(real_data, dk82, settings):
    reference = read_bold_reference(real_data)
    transform = brains.make_affine((-25, 10, 20), (60, -60, 50))
    anatomy, check = estimate_anatomy_from_epi(reference, [dk82], settings)
    rotated, _ = estimate_anatomy_from_epi(
        brains.transform_header(reference, transform), [dk82], settings
    )
    points = get_mask_coordinates(anatomy.mask)
    moved = rotated.normalization.map_to_template(transform_points(transform, points))
    assert check.status == QCStatus.PASS and not anatomy.has_t1w
    assert (moved - anatomy.normalization.map_to_template(points)).norm(dim=1).mean() < 1.5
    coverage = sample_volume(compute_epi_mask(reference), points).mean()
    assert 0.8 < coverage < 0.95

    regions = anatomy.regions["DK82"].data
    deep = [anatomy.mask.with_data(regions == index) for index in (38, 35)]
    pallidum, thalamus = (
        sample_volume(reference, get_mask_coordinates(region_mask)).mean() for region_mask in deep
    )
    assert pallidum < 0.9 * thalamus  # iron lowers its T2* signal


def test_estimate_anatomy_from_epi_incorrect_header_fails(real_data, settings):
    upside_down = brains.transform_header(read_bold_reference(real_data), np.diag([-1, 1, -1, 1]))
    assert estimate_anatomy_from_epi(upside_down, [], settings)[1].status == QCStatus.FAIL


def test_estimate_anatomy_from_epi_with_fa_matches_freesurfer(head_2mm, dk82, settings):
    _, labels, brain = head_2mm
    white = np.isin(labels.data, [*heads.WHITE_MATTER, 7, 46, 16, *range(251, 256)])
    csf = np.isin(labels.data, [0, 4, 43]) * (brain.data > 0)
    b0 = labels.with_data(np.select([csf, white, brain.data > 0], [220.0, 80, 100]))
    maps = TensorMaps(
        labels.with_data(np.where(white, 0.45, 0.08)), labels.with_data(np.where(csf, 3.0, 0.8))
    )
    anatomy, check = estimate_anatomy_from_epi(b0, [dk82], settings, maps)
    regions = sample_volume(anatomy.regions["DK82"], build_world_grid(labels), "nearest").numpy()
    assert check.status != QCStatus.FAIL
    assert heads.compute_mean_dice(regions, labels.data) > 0.66


def test_build_template_anatomy_other_template_maps_to_default(dk82, settings):
    anatomy = build_template_anatomy(MNI_6, [dk82], settings)
    regions = anatomy.regions["DK82"]
    points = get_mask_coordinates(regions.with_data(regions.data > 0))
    mapped = sample_volume(dk82.labels, anatomy.normalization.map_to_template(points), "nearest")
    assert (mapped.numpy() == regions.data[regions.data > 0]).mean() > 0.95

    in_brain = get_mask_coordinates(anatomy.mask)[::20]
    intensities, default_template = sample_volume(anatomy.brain, in_brain), load_template(MNI_2009C)
    before, after = (
        np.corrcoef(intensities, sample_volume(default_template, coordinates))[0, 1]
        for coordinates in (in_brain, anatomy.normalization.map_to_template(in_brain))
    )
    assert after > max(before, 0.85)
