import numpy as np
import pytest

from bids_app.cli import main
from bids_app.io.analyses import AnalysisDirectory
from tests.io.cohorts import SC, get_run_path, write_cohort

OPTIONS = ("--target", "group", "--folds", "2", "--repeats", "1", "--permutations", "20")
BOTH = ("--modalities", "fc", "sc")


def run_group(directory, output_name, *options):
    arguments = [directory / "input", directory / output_name, "group", "--nprocs", 1, *options]
    return main(list(map(str, arguments)))


def test_group_both_modalities_writes_saliency_of_each_and_applies(tmp_path):
    write_cohort(tmp_path / "input", participant_count=16, with_signals=False)
    get_run_path(tmp_path / "input", "sub-01", SC).unlink()
    assert run_group(tmp_path, "out", *OPTIONS, *BOTH) == 0
    analysis = AnalysisDirectory(tmp_path / "out/group/group")
    total, fc, sc = (
        analysis.read_table(name).set_index(["class", "region"])["saliency"].sort_index()
        for name in ("saliency", "saliency_fc", "saliency_sc")
    )
    np.testing.assert_allclose(fc + sc, total, atol=1e-4)
    assert sc.abs().max() > 0
    page = (analysis.path / "report.html").read_text()
    assert "square root of measured SC" in page and "output of dsbgm through its SC" in page

    assert run_group(tmp_path, "applied", "--apply", analysis.path) == 0
    expected, actual = (
        directory.read_table("predictions").query("model == 'dsbgm'")["probability_patient"]
        for directory in (analysis, AnalysisDirectory(tmp_path / "applied/group/group"))
    )
    assert len(expected) == 16
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "exit_code"),
    [
        ((*OPTIONS, *BOTH), 65),
        ((*OPTIONS, *BOTH, "--preset", "paper"), 2),
        ((*OPTIONS, *BOTH, "--models", "dsbgm-network"), 2),
        ((*OPTIONS, "--modalities", "sc"), 2),
        (BOTH, 2),
    ],
)
def test_group_unusable_modalities_exits_with_error(tmp_path, capsys, options, exit_code):
    write_cohort(tmp_path / "input", participant_count=8, with_signals=False, with_sc=False)
    assert run_group(tmp_path, "out", *options) == exit_code
    assert "--modalities" in capsys.readouterr().err
