"""Run the manual's commands and code offline, and check the outputs against the manual and BIDS."""

import doctest
import json
import re
import shlex
import shutil
import socket
import sys
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
from bids import BIDSLayout

import bids_app
from bids_app.api_reference import render_reference
from bids_app.cli import main
from bids_app.demo.people import PLANTED_REGIONS
from bids_app.io.outputs import get_sidecar_path
from bids_app.options import parse_settings
from bids_app.reports.step_descriptions import UNDESCRIBED
from tests.commands import BIN, assert_files_complete, list_output_files, run_command
from tests.conftest import ROOT
from tests.recipes import COUPLED_REGIONS, write_inputs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
USAGE = (ROOT / "docs/usage.md").read_text()
OUTPUT_NAMES = ("results", "hammers", "from-fmriprep", "models", "applied")


def extract_commands(markdown):
    code = "".join(markdown.split("```")[1::2]).replace("\\\n", " ")
    lines = re.findall(r"^connectomap (.*)", code, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if "[options]" not in line]


def get_modification_times(directory):
    return {name: (directory / name).stat().st_mtime_ns for name in list_output_files(directory)}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory, with spaces and accents in its path, in which every recipe has run."""
    directory = tmp_path_factory.mktemp("manual") / "mes données"
    write_inputs(directory)
    inputs, connections = get_modification_times(directory), []
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket.socket, "connect", lambda _, address: connections.append(address))
        for arguments in extract_commands(USAGE):
            few_streamlines = ["--streamlines", "50000"] * ("participant" in arguments)
            assert main(arguments + few_streamlines) == 0, arguments
    files = get_modification_times(directory)
    assert not connections
    assert inputs.items() <= files.items()
    assert {name.parts[0] for name in files.keys() - inputs.keys()} == set(OUTPUT_NAMES)
    return directory


@pytest.fixture
def directory_copy(directory, tmp_path):
    for name in ("xcp_d", "models", "study", "results"):
        shutil.copytree(directory / name, tmp_path / name)
    with chdir(tmp_path):
        yield tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_page_commands_parse_and_links_resolve(page):
    text = page.read_text()
    for arguments in extract_commands(text):
        parse_settings(arguments)
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_usage_python_code_predicts_planted_diagnosis(directory_copy):
    shutil.rmtree("study/sub-01/dwi")  # the fixture tracked it with other settings
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", USAGE, re.DOTALL):
        exec(code, namespace)
    assert namespace["fc"].shape == (1, 82, 82)
    assert namespace["scores"]["test_score"].mean() > 0.9


def test_tutorial_strongest_differences_join_planted_regions(tmp_path):
    namespace, tutorial = {}, (ROOT / "docs/tutorial.md").read_text()
    with chdir(tmp_path):
        for language, code in re.findall(r"```(\w+)\n(.*?)```", tutorial, re.DOTALL):
            if language == "python":
                exec(code, namespace)
            else:
                assert main(shlex.split(code)[1:]) == 0, code
    strongest = namespace["significant"].nlargest(3, "estimate")
    assert len(strongest) == 3
    assert {*strongest["region_a"], *strongest["region_b"]} <= set(PLANTED_REGIONS)
    assert "<svg" in (tmp_path / "difference.svg").read_text()


@pytest.mark.parametrize(
    "name", ["run", "load_results", "load_model", "ParticipantSettings", "GroupSettings"]
)
def test_public_api_examples_give_documented_output(directory_copy, name):
    public_object = getattr(bids_app, name)
    example = doctest.DocTestFinder(recurse=False).find(public_object, name)[0]
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def test_api_reference_page_matches_docstrings():
    assert (ROOT / "docs/api.md").read_text() == render_reference(), "Run `make docs`."


def test_import_of_package_loads_no_numerical_library():
    code = "import sys, bids_app; bids_app.run; print({'numpy', 'torch'} & set(sys.modules))"
    assert run_command(sys.executable, "-c", code).stdout.strip() == "set()"


def test_load_results_without_group_level_equals_participant_file(directory):
    path = next(directory.glob("from-fmriprep/sub-01/func/*pearsoncorrelation_relmat.tsv"))
    expected = pd.read_csv(path, sep="\t", index_col="Node")
    results = bids_app.load_results(str(directory / "from-fmriprep"))
    connectomes = results.connectomes["DK82"]
    np.testing.assert_allclose(connectomes.fc[0], expected, atol=1e-5)
    assert connectomes.regions == list(expected.index)
    assert list(results.quality["participant_id"]) == ["sub-01"]
    assert results.analyses == {} and results.phenotypes.empty


def test_load_results_after_analysis_returns_input_phenotypes(directory):
    results = bids_app.load_results(directory / "models")
    expected = pd.read_csv(directory / "xcp_d/participants.tsv", sep="\t")
    columns = ["participant_id", "diagnosis", "sex", "site"]
    assert results.phenotypes[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()
    analysis = results.analyses["diagnosis"]
    mean_fc = results.connectomes["Toy"].fc.mean(0)
    np.testing.assert_allclose(analysis.matrices["mean_fc"], mean_fc, atol=1e-5)
    assert len(analysis.read_maps("direction")) == len(expected)


def test_load_results_on_other_directory_names_it(tmp_path):
    with pytest.raises(bids_app.ConnectomapError, match=f"output_dir=.*{tmp_path.name}"):
        bids_app.load_results(tmp_path)


def test_outputs_are_complete_and_documented(directory):
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/outputs.md").read_text(), re.MULTILINE)
    patterns = [re.sub("<.*?>", "[^/]*", re.escape(n)) for n in re.findall("`(.*?)`", str(rows))]
    documented = re.compile(rf"(^|/)({'|'.join(patterns)})$")
    for root in (directory / name for name in OUTPUT_NAMES):
        assert_files_complete(root)
        files = list_output_files(root)
        names = {name for name in files if documented.search(name.as_posix())}
        assert files - names - set(map(get_sidecar_path, names)) == set()
        assert {get_sidecar_path(name) for name in names if name.suffix == ".tsv"} <= files


def test_outputs_contain_no_absolute_path_or_placeholder(directory):
    for root in (directory / name for name in OUTPUT_NAMES):
        for name in list_output_files(root):
            for text in (str(directory.parent), str(ROOT), UNDESCRIBED, "this figure is missing"):
                assert text.encode() not in (root / name).read_bytes(), (name, text)


def test_outputs_pass_bids_validator(directory):
    result = run_command(BIN / "bids-validator-deno", "--json", directory / "results", check=False)
    issues = json.loads(result.stdout)["issues"]["issues"]
    assert [issue for issue in issues if issue["severity"] == "error"] == []


def test_pybids_query_finds_fc_with_metadata(directory):
    layout = BIDSLayout(directory / "results", validate=False, is_derivative=True)
    matrices = layout.get(
        subject="01", task="rest", atlas="DK82", suffix="relmat", extension=".tsv", datatype="func"
    )
    (fc,) = (file for file in matrices if "stat-pearsoncorrelation" in file.filename)
    assert fc.get_metadata()["Settings"]["fd_threshold"] == 0.5


def test_participant_level_on_fmriprep_run_recovers_planted_edge(directory):
    path = next(directory.glob("from-fmriprep/sub-01/func/*pearsoncorrelation_relmat.tsv"))
    fc = pd.read_csv(path, sep="\t", index_col="Node")
    edges = fc.where(~np.eye(len(fc), dtype=bool)).stack()
    assert set(edges.idxmax()) == set(COUPLED_REGIONS)


def test_participant_level_with_corrupt_inputs_fails_only_those(directory, tmp_path, capsys):
    study = shutil.copytree(directory / "study", tmp_path / "study")
    results = shutil.copytree(directory / "results", study / "derivatives/connectomap")
    t1w = (study / "sub-01/anat/sub-01_T1w.nii.gz").read_bytes()
    for participant in ("sub-02", "sub-03"):
        (study / participant / "anat").mkdir(parents=True)
    (study / "sub-02/anat/sub-02_T1w.nii.gz").write_bytes(t1w[: len(t1w) // 2])
    (study / "sub-03/anat/sub-03_T1w.nii.gz").symlink_to("../../.git/annex/absent")
    modification_times = get_modification_times(results / "sub-01")

    assert main([str(study), str(results), "participant", "--streamlines", "50000"]) == 1
    message = capsys.readouterr().err
    assert re.search(
        "2 of 3 participants failed.*sub-02_T1w.nii.gz.*truncated.*datalad get", message, re.DOTALL
    )
    assert get_modification_times(results / "sub-01") == modification_times
    assert "truncated" in (results / "sub-02.html").read_text()
