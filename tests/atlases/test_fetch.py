"""`connectomap-fetch`, with the real Schaefer files served by a stub of the download."""

from types import SimpleNamespace

import pytest
import requests

from bids_app.atlases import find_atlas, load_atlas
from bids_app.atlases.fetch import main
from bids_app.atlases.templates import MNI_6


def raise_connection_error(*_, **__):
    raise requests.ConnectionError


@pytest.fixture
def archive(tmp_path, monkeypatch, real_data):
    """The contents of Schaefer100's files by name; the cache has only their placeholders."""
    directory = tmp_path / "cache" / f"tpl-{MNI_6}"
    directory.mkdir(parents=True)
    monkeypatch.setenv("TEMPLATEFLOW_HOME", str(directory.parent))
    monkeypatch.setattr(requests, "get", raise_connection_error)
    paths = list(real_data.glob("images/atlases/*100Parcels*"))
    for path in paths:
        (directory / path.name).touch()
    return {path.name: path.read_bytes() for path in paths}


def serve_archive(monkeypatch, archive, byte_count=None):
    def get_response(url, **_):
        content = archive[url.rpartition("/")[2]]
        return SimpleNamespace(
            status_code=200,
            headers={"content-length": len(content)},
            iter_content=lambda _: [content[:byte_count]],
        )

    monkeypatch.setattr(requests, "get", get_response)


def test_main_schaefer_name_makes_atlas_loadable_offline(archive, monkeypatch, tmp_path, capsys):
    serve_archive(monkeypatch, archive)
    assert main(["Schaefer100", "--template", MNI_6]) == 0
    assert "Schaefer100 (100 regions)" in capsys.readouterr().out
    monkeypatch.setattr(requests, "get", raise_connection_error)
    table = load_atlas(find_atlas("Schaefer100"), MNI_6, tmp_path / "work").table
    assert table["network"].tolist() == [name.split("_")[2] for name in table["name"]]


def test_main_truncated_download_fails_and_succeeds_on_retry(archive, monkeypatch, capsys):
    serve_archive(monkeypatch, archive, byte_count=100)
    assert main(["Schaefer100"]) != 0
    assert "could not be downloaded" in capsys.readouterr().err
    serve_archive(monkeypatch, archive)
    assert main(["Schaefer100"]) == 0


def test_main_unknown_name_lists_available_names(archive, capsys):
    assert main(["Schaefer101"]) == 2
    assert "DK82, HOAAL132, Schaefer100" in capsys.readouterr().err
