import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.diffusion import phantom
from benchmarks.diffusion.files import make_dwi_scan, write_series
from bids_app.diffusion.gradients import GradientTable
from bids_app.errors import MissingInputError, UnusableDataError
from bids_app.io.gradients import check_dwi, read_run

TABLE = phantom.make_gradient_table([(1000, 8), (2000, 8)])
LAS = np.diag([-2.0, 2, 2, 1])


def write_dwi(directory, table=TABLE, affine=LAS, name="dwi", **options):
    data = np.ones((len(table), 4, 4, 4), np.float32)
    return write_series(directory / name, data, affine, table, **options)


def assert_matches_table(series):
    gradients = read_run(series).gradients
    np.testing.assert_allclose(gradients.directions, TABLE.directions, atol=1e-4)
    assert [list(shell) for shell in gradients.shells] == [
        [0, 1],
        [*range(2, 10)],
        [*range(10, 18)],
    ]


@pytest.mark.parametrize(
    ("axes", "expected"),
    [
        ([[-2, 0, 0], [0, 2, 0], [0, 0, 3]], [-0.8, 0.6, 0]),
        ([[2, 0, 0], [0, 2, 0], [0, 0, 3]], [-0.8, 0.6, 0]),  # the same table serves LAS and RAS
        ([[-2, 0, 0], [0, -2, 0], [0, 0, 3]], [0.8, -0.6, 0]),
        ([[0, 0, -3], [-2, 0, 0], [0, 2, 0]], [0, 0.8, 0.6]),  # sagittal: P, S, L
        ([[0, 0, 3], [-2, 0, 0], [0, 2, 0]], [0, -0.8, 0.6]),
        ([[-2, 0, 0], [0, 1.6, -1.8], [0, 1.2, 2.4]], [-0.8, 0.48, 0.36]),  # oblique
    ],
)
def test_read_run_fsl_vectors_are_rotated_to_world_space(tmp_path, axes, expected):
    affine = np.eye(4)
    affine[:3, :3] = axes
    series = write_dwi(tmp_path, TABLE[np.array([0, 2])], affine)
    series.bvec.write_text("0 0.8\n0 0.6\n0 0\n")
    np.testing.assert_allclose(read_run(series).gradients.directions[1], expected, atol=1e-6)


@pytest.mark.parametrize("b0_value", [1.29, 5, 10])
def test_read_run_small_b_and_jittered_shells_are_grouped(tmp_path, b0_value):
    jitter = np.random.default_rng(0).uniform(-30, 30, len(TABLE))
    bvals = np.where(TABLE.dwi_mask, TABLE.bvals + jitter, b0_value)
    directions = np.where(TABLE.dwi_mask[:, None], TABLE.directions, [1, 0, 0])
    assert_matches_table(write_dwi(tmp_path, GradientTable(bvals, directions)))


def test_read_run_transposed_comma_separated_tables_are_equivalent(tmp_path):
    series = write_dwi(tmp_path)
    for path in (series.bval, series.bvec):
        np.savetxt(path, np.loadtxt(path).T, delimiter=", ", newline="\r\n", encoding="utf-8-sig")
    assert_matches_table(series)


def test_read_run_unnormalized_vectors_and_nan_at_b0_are_equivalent(tmp_path):
    lengths = np.where(TABLE.dwi_mask, np.linspace(0.5, 3, len(TABLE)), np.nan)
    assert_matches_table(
        write_dwi(tmp_path, GradientTable(TABLE.bvals, TABLE.directions * lengths[:, None]))
    )


def test_read_run_b_table_takes_precedence_over_bvec(tmp_path):
    series = write_dwi(tmp_path, TABLE.rotate(np.diag([-1, 1, 1])), np.diag([-2.0, -2, 2, 1]))
    rows = np.column_stack([TABLE.directions, TABLE.bvals])
    np.savetxt(tmp_path / "dwi.b", rows, header="command_history: mrconvert")
    assert_matches_table(replace(series, b_table=tmp_path / "dwi.b"))


def test_read_run_trace_volume_is_excluded(tmp_path):
    trace = GradientTable(np.array([1000.0]), np.zeros((1, 3)))
    series = write_dwi(tmp_path, GradientTable.concatenate([trace, TABLE]))
    assert_matches_table(series)
    assert read_run(series).volumes.tolist() == [*range(1, 19)]


def test_check_dwi_derived_series_without_table_is_excluded(tmp_path):
    adc = write_dwi(tmp_path, name="adc", metadata={"ImageType": ["DERIVED", "DIFFUSION", "ADC"]})
    acquired, adc = write_dwi(tmp_path), replace(adc, bval=None, bvec=None)
    assert [run.series for run in check_dwi(make_dwi_scan(adc, acquired))] == [acquired]
    with pytest.raises(UnusableDataError, match=r"adc\.nii contains only maps"):
        check_dwi(make_dwi_scan(adc))


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("bval", "0 1000 1000", "1 x 3 numbers, but its image has 18 volumes"),
        ("bvec", "0 1\n0 0\n0 0", "3 x 2 numbers, but its image has 18 volumes"),
        ("bvec", "", "its image has 18 volumes"),
        ("bvec", "0 1\n0\n0 0", "not a table of numbers"),
        ("bval", "zero one", "not a table of numbers"),
        ("bval", "0 " + "1e9 " * 17, "s/mm²"),
        ("bval", "nan " * 18, "s/mm²"),
    ],
)
def test_check_dwi_invalid_table_raises_with_file_name(tmp_path, kind, text, message):
    series = write_dwi(tmp_path)
    getattr(series, kind).write_text(text)
    with pytest.raises(UnusableDataError, match=rf"dwi\.{kind}.*{message}"):
        check_dwi(make_dwi_scan(series))


def test_check_dwi_missing_table_raises(tmp_path):
    with pytest.raises(MissingInputError, match=r"dwi\.nii has no \.bval or no \.bvec"):
        check_dwi(make_dwi_scan(replace(write_dwi(tmp_path), bvec=None)))


def test_check_dwi_no_b0_in_any_series_raises(tmp_path):
    weighted = write_dwi(tmp_path, TABLE[TABLE.dwi_mask], name="weighted")
    with pytest.raises(UnusableDataError, match=r"weighted\.bvec: no volume has b = 0"):
        check_dwi(make_dwi_scan(weighted))
    assert len(check_dwi(make_dwi_scan(weighted, write_dwi(tmp_path, TABLE[~TABLE.dwi_mask])))) == 2


@pytest.mark.parametrize(
    "table",
    [
        TABLE[np.tile(np.arange(5), 4)],
        GradientTable(TABLE.bvals, TABLE.directions * [1, 1, 0]),
        GradientTable(TABLE.bvals / 1000, TABLE.directions),
    ],
    ids=["three directions repeated", "in one plane", "b in ms/µm²"],
)
def test_check_dwi_degenerate_directions_raises(tmp_path, table):
    with pytest.raises(UnusableDataError, match="at least 6 that are distributed over the sphere"):
        check_dwi(make_dwi_scan(write_dwi(tmp_path, table)))


def test_import_gradients_does_not_import_torch():
    code = "import sys, bids_app.io.gradients; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
