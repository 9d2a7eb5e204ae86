"""Run the command in a subprocess, and compare its outputs."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 900


def build_command(*arguments):
    return [str(argument) for argument in (BIN / "connectomap", *arguments)]


def run_command(*arguments, check=True, **options):
    result = subprocess.run(
        list(map(str, arguments)),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def list_output_files(directory):
    """Return the relative paths of all files outside the work directory."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in paths if path.parts[0] != ".work"}


def assert_files_complete(directory):
    """Assert that no file with a final (non-temporary) name is truncated."""
    for name in list_output_files(directory):
        if any(part.startswith(".") for part in name.parts):
            continue
        content = (directory / name).read_bytes()
        assert content, name
        if name.suffix == ".gz":
            gzip.decompress(content)
        elif name.suffix == ".json":
            json.loads(content)
        elif name.suffix == ".npz":
            dict(np.load(directory / name))
        elif name.suffix == ".tsv":
            assert content.endswith(b"\n"), name
            assert len({line.count(b"\t") for line in content.splitlines()}) == 1, name
        elif name.suffix == ".html":
            assert content.rstrip().endswith(b"</html>"), name


def assert_same_results(directory, expected_directory):
    """Assert that both directories contain the same files and the same table values."""
    assert list_output_files(directory) == list_output_files(expected_directory)
    tables = [name for name in list_output_files(expected_directory) if name.suffix == ".tsv"]
    assert tables
    for name in tables:
        actual, expected = (
            pd.read_csv(root / name, sep="\t") for root in (directory, expected_directory)
        )
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-4, atol=1e-5, obj=str(name))
