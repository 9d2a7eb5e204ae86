import json
import shlex
import tomllib

import pytest

from bids_app.descriptors import render_boutiques, render_markdown
from bids_app.options import parse_settings
from tests.commands import BIN, run_command
from tests.conftest import ROOT


@pytest.mark.parametrize(
    ("name", "render"), [("docs/options.md", render_markdown), ("boutiques.json", render_boutiques)]
)
def test_render_descriptor_matches_committed_file(name, render):
    assert (ROOT / name).read_text() == render() + "\n", "Run make docs."


def test_boutiques_descriptor_is_valid_and_yields_parsable_command(tmp_path):
    inputs = {"bids_dir": "in", "output_dir": "out", "analysis_level": "participant"}
    (tmp_path / "call.json").write_text(
        json.dumps(inputs | {"bandpass": [0.02, 0.1], "dry_run": True})
    )
    run_command(BIN / "bosh", "validate", ROOT / "boutiques.json")
    result = run_command(
        BIN / "bosh", "exec", "simulate", ROOT / "boutiques.json", "-i", tmp_path / "call.json"
    )
    settings = parse_settings(shlex.split(result.stdout.split("connectomap")[-1]))
    assert (settings.bandpass, settings.dry_run) == ((0.02, 0.1), True)


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    directories = {path.parent.relative_to(ROOT) for path in (ROOT / "bids_app").rglob("*.py")}
    assert {".".join(directory.parts) for directory in directories} | {
        "bids_app.boilerplate"
    } == set(listed)


def test_dockerfile_passes_hadolint():
    assert run_command(BIN / "hadolint", ROOT / "Dockerfile").stdout == ""
