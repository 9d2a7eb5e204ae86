"""Atlases whose file names have TemplateFlow entities, and atlas validation in a dry run."""

import nibabel as nib
import numpy as np
import pytest

from bids_app.atlases import find_atlas, find_atlases, load_atlas
from bids_app.atlases.templates import MNI_2009C
from bids_app.errors import MissingInputError, UnusableDataError, UsageError
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.level import run_participants
from tests.atlases.builders import TABLE, write_atlas


def write_atlas_with_table(directory, image_stem, table_stem):
    image = write_atlas(directory, stem=image_stem)
    return image, (directory / f"{image_stem}.tsv").rename(directory / f"{table_stem}.tsv")


@pytest.mark.parametrize(
    "table_stem", [f"tpl-{MNI_2009C}_atlas-A_desc-x_dseg", "desc-x_atlas-A_dseg", "atlas-A_dseg"]
)
def test_find_atlas_table_with_fewer_entities_is_found(tmp_path, table_stem):
    image_stem = f"tpl-{MNI_2009C}_res-01_atlas-A_desc-x_dseg"
    image, table = write_atlas_with_table(tmp_path, image_stem, table_stem)
    for decoy in ("dseg", f"tpl-{MNI_2009C}_dseg", "atlas-A_desc-y_dseg", "atlas-A_stats"):
        (tmp_path / f"{decoy}.tsv").write_text(TABLE)
    assert find_atlas(str(image)).files == (image, table)
    table.unlink()
    with pytest.raises(MissingInputError, match="has no table"):
        find_atlas(str(image))


@pytest.mark.parametrize(
    ("entities", "expected"),
    [
        (["scale-100", "scale-200"], ["Ascale100", "Ascale200"]),
        (["cohort-1", "cohort-2"], ["Acohort1", "Acohort2"]),
        (["desc-7n", "desc-17n"], ["A7n", "A17n"]),
        (["desc-7n"], ["A"]),
    ],
)
def test_find_atlases_same_atlas_label_gets_distinct_names(tmp_path, entities, expected):
    images = [write_atlas(tmp_path, stem=f"atlas-A_{entity}_dseg") for entity in entities]
    sources = find_atlases(list(map(str, images)), MNI_2009C)
    assert [source.name for source in sources] == expected
    assert all(entity in s.files[1].name for entity, s in zip(entities, sources, strict=True))


def test_find_atlas_name_with_dots_finds_matching_table(tmp_path):
    write_atlas(tmp_path, stem="parcels.v1")
    source = find_atlas(str(write_atlas(tmp_path, stem="parcels.v2")), MNI_2009C)
    assert (source.name, source.files[1].name) == ("parcelsv2", "parcels.v2.tsv")


def test_find_atlas_cohort_entity_selects_template_cohort(tmp_path, monkeypatch):
    monkeypatch.setattr("bids_app.atlases.sources.find_template_files", lambda space: ())
    image = str(write_atlas(tmp_path, stem="tpl-Children_cohort-2_res-1_atlas-A_dseg"))
    assert find_atlas(image).space == find_atlas(image, "Children+2").space == "Children+2"
    with pytest.raises(UsageError, match="one space"):
        find_atlas(image, "Children+3")


def test_load_atlas_index_above_limit_raises(tmp_path):
    path = write_atlas(tmp_path, TABLE.replace("1007", "614454277"))
    image = nib.load(path)
    labels = np.rint(image.get_fdata()).astype(np.int32)
    labels[labels == 1007] = 614454277
    nib.Nifti1Image(labels, image.affine).to_filename(path)
    with pytest.raises(UnusableDataError, match=r"too large.*16777215.*Renumber"):
        load_atlas(find_atlas(str(path), MNI_2009C), MNI_2009C, tmp_path)


def test_run_participants_dry_run_rejects_invalid_atlas(tmp_path):
    atlas = write_atlas(tmp_path / "atlas", "index\tname\n2\ta\n39\tb\n1006\tc\n")
    (tmp_path / "bids/sub-01/anat").mkdir(parents=True)
    (tmp_path / "bids/sub-01/anat/sub-01_T1w.nii.gz").write_bytes(atlas.read_bytes())
    settings = ParticipantSettings(
        bids_dir=tmp_path / "bids",
        output_dir=tmp_path / "out",
        atlas=(str(atlas),),
        atlas_space=MNI_2009C,
        skip_bids_validation=True,
        dry_run=True,
    )
    with pytest.raises(UnusableDataError, match="off by one"):
        run_participants(settings)
    assert not settings.output_dir.exists()
