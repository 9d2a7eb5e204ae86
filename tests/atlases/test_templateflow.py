"""TemplateFlow's atlases and templates, from a local cache. Downloads go to a stub."""

from types import SimpleNamespace

import numpy as np
import pytest
import requests

from bids_app.atlases import find_atlas, load_atlas, load_template
from bids_app.atlases.templates import MNI_2009C
from bids_app.errors import MissingInputError, UsageError
from bids_app.imaging.volume import Volume
from bids_app.io.images import write_volume
from tests.atlases.builders import write_atlas


@pytest.fixture(autouse=True)
def templateflow_home(tmp_path, monkeypatch):
    """A cache with two Schaefer atlases, and a stub that fails every download."""

    def raise_connection_error(*_, **__):
        raise requests.ConnectionError

    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(tmp_path))
    monkeypatch.setattr(requests, "get", raise_connection_error)
    for networks in (7, 17):
        stem = f"tpl-{MNI_2009C}_res-01_atlas-Schaefer2018_desc-200Parcels{networks}Networks_dseg"
        table = write_atlas(tmp_path / f"tpl-{MNI_2009C}", stem=stem).with_name(f"{stem}.tsv")
        table.rename(table.with_name(table.name.replace("res-01_", "")))
    return tmp_path


@pytest.mark.parametrize(("spec", "networks"), [("schaefer200", 7), ("Schaefer200x17", 17)])
def test_find_atlas_cached_name_returns_matching_table(templateflow_home, spec, networks):
    source = find_atlas(spec)
    assert source.name.lower() == spec.lower()
    assert all(f"Parcels{networks}Networks" in file.name for file in source.files)
    assert load_atlas(source, MNI_2009C, templateflow_home / "work").names == [
        "motor L",
        "fluid",
        "deep R",
    ]


def test_find_atlas_uncached_offline_raises_with_remedy(templateflow_home):
    next(templateflow_home.glob("*/*Parcels7Networks_dseg.nii.gz")).write_bytes(b"")
    with pytest.raises(MissingInputError, match=r"ConnectionError.*TEMPLATEFLOW_HOME"):
        find_atlas("Schaefer200")


def test_find_atlas_placeholder_downloads_file(templateflow_home, monkeypatch):
    image = next(templateflow_home.glob("*/*Parcels7Networks_dseg.nii.gz"))
    content = image.read_bytes()
    image.write_bytes(b"")
    response = SimpleNamespace(status_code=200, headers={}, iter_content=lambda _: [content])
    monkeypatch.setattr(requests, "get", lambda *_, **__: response)
    assert find_atlas("Schaefer200").files[0].read_bytes() == content


def test_find_atlas_unknown_name_lists_available_names():
    with pytest.raises(UsageError, match="DK82, HOAAL132, Schaefer200x17, Schaefer200"):
        find_atlas("Schaefer201")
    with pytest.raises(UsageError, match=MNI_2009C):
        load_template("MNI")


def test_load_template_cohort_returns_masked_t1w(templateflow_home):
    stem = templateflow_home / "tpl-Children" / "cohort-2" / "tpl-Children_cohort-2_res-1"
    head = Volume(np.arange(27, dtype=np.float32).reshape(3, 3, 3), np.eye(4))
    write_volume(stem.with_name(f"{stem.name}_T1w.nii.gz"), head)
    write_volume(
        stem.with_name(f"{stem.name}_desc-brain_mask.nii.gz"), head.with_data(head.data > 24)
    )
    assert load_template("Children+2").data.sum() == 25 + 26
