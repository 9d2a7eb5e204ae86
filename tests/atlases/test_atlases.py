"""The built-in atlases, and atlases by path."""

import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec
from threadpoolctl import threadpool_limits

from bids_app.atlases import find_atlas, load_atlas, load_template
from bids_app.atlases.symmetric import SYMMETRIC_T1W, resample_from_symmetric
from bids_app.atlases.templates import MNI_6, MNI_2009C, locate_package_file
from bids_app.errors import InvalidDatasetError, MissingInputError, UnusableDataError, UsageError
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.volume import Volume
from bids_app.io.images import read_volume
from tests.atlases.builders import CENTERS, TABLE, write_atlas


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def load_local_atlas(image, cache_directory):
    return load_atlas(find_atlas(str(image), MNI_2009C), MNI_2009C, cache_directory)


def test_load_atlas_dk82_has_abagen_indices_and_41_regions_per_hemisphere(cache_directory):
    atlas = load_atlas(find_atlas("dk82"), MNI_2009C, cache_directory)
    table = atlas.table.set_index("name")
    assert atlas.name == "DK82"
    assert list(atlas.table) == ["index", "name", "hemisphere", *"xyz", "lobe", "network"]
    assert np.unique(atlas.labels.data).tolist() == [0, *atlas.indices] == list(range(83))
    assert table.index.is_unique
    assert table["hemisphere"].tolist() == ["L"] * 41 + ["R"] * 41
    assert len(atlas.cortical_indices) == 68
    assert table.loc["L_hippocampus", [*"xyz"]].tolist() == pytest.approx([-26, -22, -15], abs=3)
    lobes = table.loc[["R_precuneus", "R_cuneus", "L_parsopercularis", "L_amygdala"], "lobe"]
    assert lobes.tolist() == ["parietal", "occipital", "frontal", "subcortical"]


def test_load_atlas_dk82_resampling_improves_gray_matter_overlap(cache_directory):
    template, source = load_template(MNI_2009C), find_atlas("DK82")
    atlas = load_atlas(source, MNI_2009C, cache_directory)
    low, high = np.quantile(template.data[template.data > 0], [0.12, 0.62])
    is_gray = template.with_data((template.data > low) & (template.data < high))
    resampled, original = (
        sample_volume(
            is_gray,
            get_mask_coordinates(labels.with_data(np.isin(labels.data, atlas.cortical_indices))),
        )
        for labels in (atlas.labels, read_volume(source.files[0]))
    )
    assert resampled.mean() > original.mean() + 0.03


def test_resample_from_symmetric_template_matches_asymmetric_template():
    template, symmetric = load_template(MNI_2009C), read_volume(locate_package_file(SYMMETRIC_T1W))
    symmetric = symmetric.with_data(symmetric.data * (255 / symmetric.data.max()))
    brain = template.with_data(template.data > 0)
    resampled, original = (
        np.corrcoef(sample_volume(image, get_mask_coordinates(brain)), template.data[brain.data])[
            0, 1
        ]
        for image in (resample_from_symmetric(symmetric), symmetric)
    )
    assert resampled > original + 0.05


def test_resample_from_symmetric_thread_count_changes_no_label():
    labels = read_volume(find_atlas("DK82").files[0])
    with threadpool_limits(1):
        expected = resample_from_symmetric(labels).data
    with threadpool_limits(2):
        assert np.array_equal(resample_from_symmetric(labels).data, expected)


def test_load_atlas_hoaal132_has_conn_regions_in_template_space(cache_directory):
    atlas = load_atlas(find_atlas("HOAAL132"), MNI_2009C, cache_directory)
    lobes = atlas.table["lobe"]
    assert len(set(atlas.names)) == 132 == len(np.unique(atlas.labels.data)) - 1
    assert atlas.cortical_indices.tolist() == list(range(1, 92))
    assert lobes[91:106].isin(["subcortical", "brainstem"]).all()
    assert (lobes[106:] == "cerebellum").all()
    assert atlas.table["hemisphere"][:91].value_counts().to_dict() == {"L": 43, "R": 43}

    dk82 = load_atlas(find_atlas("DK82"), MNI_2009C, cache_directory)
    putamen = atlas.labels.data == atlas.indices[atlas.names.index("Left_Putamen")]
    expected = dk82.labels.with_data(dk82.labels.data == dk82.names.index("L_putamen") + 1)
    assert (
        sample_volume(atlas.labels.with_data(putamen), get_mask_coordinates(expected)).mean() > 0.8
    )


def test_load_atlas_default_template_does_not_import_torch(cache_directory):
    code = (
        "import sys, pathlib; from bids_app.atlases import find_atlas, load_atlas; "
        f"load_atlas(find_atlas('DK82'), '{MNI_2009C}', pathlib.Path(sys.argv[1])); "
        "sys.exit('torch' in sys.modules or 'templateflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, cache_directory], check=True)


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        "\ufeffMy atlas, by me\r\n\r\nName; INDEX\r\n"
        " deep R ; 1007\r\nBackground;0\r\nmotor L;3,0\r\nfluid;40\r\n",
        "id,label,color\n40,fluid,red\n3,motor L,blue\n1007,deep R,green\n",
    ],
    ids=["bids", "spreadsheet", "other columns"],
)
def test_load_atlas_noncontiguous_float_labels_keep_names(tmp_path, cache_directory, table):
    atlas = load_local_atlas(write_atlas(tmp_path, table), cache_directory)
    assert atlas.name == "Mine"
    assert atlas.names == ["motor L", "fluid", "deep R"]
    assert atlas.indices.tolist() == list(CENTERS)
    np.testing.assert_allclose(atlas.table[[*"xyz"]], list(CENTERS.values()), atol=0.1)


def test_load_atlas_local_atlas_classifies_regions_by_location(tmp_path, cache_directory):
    atlas = load_local_atlas(write_atlas(tmp_path), cache_directory)
    assert atlas.cortical_indices.tolist() == [3]
    assert atlas.parenchyma_indices.tolist() == [3, 1007]


def test_load_atlas_duplicate_and_absent_regions_keep_unique_rows(
    tmp_path, cache_directory, caplog
):
    table = "index\tname\n3\tsame\n40\tsame\n41\tabsent\n1007\t<b>\n"
    atlas = load_local_atlas(write_atlas(tmp_path, table), cache_directory)
    assert atlas.names == ["same_3", "same_40", "absent", "<b>"]
    assert atlas.table["x"].isna().tolist() == [False, False, True, False]
    assert "no voxel of absent" in caplog.text


def test_load_atlas_modified_table_invalidates_cache(tmp_path, cache_directory):
    load_local_atlas(write_atlas(tmp_path), cache_directory)
    assert (
        "wet"
        in load_local_atlas(
            write_atlas(tmp_path, TABLE.replace("fluid", "wet")), cache_directory
        ).names
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("index\tname\n2\ta\n39\tb\n1006\tc\n", "off by one"),
        (TABLE + "3\tagain\n", "unique positive integer index"),
        ("index\tname\n3\tRight-motor\n40\tfluid\n1007\tlh_deep\n", "opposite hemisphere"),
        ("number\tstructure\n3\ta\n", "index, name"),
    ],
)
def test_load_atlas_invalid_table_raises(tmp_path, cache_directory, table, message):
    with pytest.raises((UnusableDataError, InvalidDatasetError), match=message):
        load_local_atlas(write_atlas(tmp_path, table), cache_directory)


@pytest.mark.parametrize(
    ("modify_image", "message"),
    [
        (lambda data, affine: (data / 7, affine), "non-integer"),
        (lambda data, affine: (data * 0, affine), "no region"),
        (lambda data, affine: (data, from_matvec(np.eye(3), [90, 126, 72]) @ affine), "outside"),
    ],
)
def test_load_atlas_invalid_image_raises(tmp_path, cache_directory, modify_image, message):
    path = write_atlas(tmp_path)
    image = nib.load(path)
    nib.Nifti1Image(*modify_image(image.get_fdata(), image.affine)).to_filename(path)
    with pytest.raises(UnusableDataError, match=message):
        load_local_atlas(path, cache_directory)


def test_find_atlas_missing_or_conflicting_space_raises(tmp_path):
    without_space = write_atlas(tmp_path)
    with_space = write_atlas(tmp_path, stem=f"atlas-Mine_space-{MNI_6}_res-02_dseg")
    with pytest.raises(UsageError, match="--atlas-space"):
        find_atlas(str(without_space))
    assert find_atlas(str(with_space)).space == MNI_6
    with pytest.raises(UsageError, match="one space"):
        find_atlas(str(with_space), MNI_2009C)


def test_find_atlas_table_without_space_entity_is_inherited(tmp_path):
    image = write_atlas(tmp_path, stem=f"atlas-Mine_space-{MNI_6}_dseg")
    table = next(tmp_path.glob("*.tsv")).rename(tmp_path / "atlas-Mine_dseg.tsv")
    assert find_atlas(str(image)).files == (image, table)
    table.unlink()
    with pytest.raises(MissingInputError, match="has no table"):
        find_atlas(str(image))


def test_load_template_default_matches_templateflow_mask(real_data):
    path = real_data / f"images/templates/tpl-{MNI_2009C}_res-02_desc-brain_mask.nii.gz"
    expected, template = nib.load(path), load_template(MNI_2009C)
    expected_mask = Volume(expected.get_fdata() > 0, expected.affine)
    assert (
        sample_volume(
            template.with_data(template.data > 0), get_mask_coordinates(expected_mask)
        ).mean()
        > 0.97
    )


def test_load_atlas_new_algorithm_version_invalidates_cache(tmp_path, cache_directory, monkeypatch):
    image = write_atlas(tmp_path, stem="atlas-Versioned_dseg")
    for _ in range(2):
        load_local_atlas(image, cache_directory)
    assert len(list(cache_directory.glob("Versioned-*"))) == 1
    monkeypatch.setattr("bids_app.atlases.cache.ALGORITHM_VERSION", -1)
    load_local_atlas(image, cache_directory)
    assert len(list(cache_directory.glob("Versioned-*"))) == 2
