"""Tests that the methods text describes exactly the steps that ran."""

import ast
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bids_app import imaging, qc, workflows
from bids_app.io.records import get_record_path
from bids_app.qc.checks import StageResult
from bids_app.reports import methods
from bids_app.reports.methods import describe_analysis, write_citation
from bids_app.reports.references import BOILERPLATE_DIRECTORY, load_references
from bids_app.reports.step_descriptions import UNDESCRIBED, describe_steps, load_macros
from tests.reports.derivatives import SOFTWARE, add_record

EXPERIMENT = {"models": ["dsbgm"], "references": ["constant"], "folds": 5, "repeats": 1}
EXPERIMENT |= {"keep_together": None}
SETTINGS = {"random_seed": 0, "preset": "default", "tune": 0, "bandpass": [0.01, 0.16]}
SETTINGS |= {"template": "T", "registration": "nonlinear"}
SETTINGS |= dict.fromkeys(["contrast", "apply", "keep_together"])
# The parameters that each step's sentence needs; a step that is not here needs none.
STEP_PARAMETERS = {
    "brain_extraction": {"method": "deepbet"},
    "normalisation": {"template": "T", "registration": "affine", "lesion_mask": True},
    "nucleus_segmentation": {"local_warp": True},
    "distortion": {"method": "direct field map"},
    "fieldmapless_distortion": {"inferred_axis": True},
    "dummy_scans": {"count": 3},
    "preprocessed_bold": {"space": "T1w"},
    "motion_correction": {"single_band_reference": True},
    "echo_combination": {"echoes": 3},
    "smoothing": {"fwhm_mm": 8.0},
    "respiration_filter": {"half_width_hz": 0.08},
    "outlier_censoring": {"ratio": 1.5, "z_score": 5.0},
    "censoring": {"fd_threshold_mm": 0.5, "scrub": True},
    "temporal_filter": {"low_hz": 0.01, "high_hz": 0.16, "order": 4, "above_nyquist": False},
    "confound_regression": {"parts": ["motion-full", "anat_separated", "high_pass"]},
    "task": {"regressed": False},
    "regional_signals": {"signal": "trimmed", "depth": "band", "trim": 0.07, "min_coverage": 0.5},
    "preprocessed_dwi": {"space": "ACPC"},
    "dwi_motion": {"eddy_currents": True},
    "tensor": {"highest_b": 1000.0},
    "fibres": {"most": 2, "shells": 1},
    "tracking": {"seeds": 2000000, "seed_fa": 0.2, "step_mm": 1.0, "max_angle_degrees": 45}
    | {"tissue_classes": True},
    "structural_connectome": {"reach_mm": 2.0, "min_coverage": 0.5},
    "selection": {"pipelines": ["XCP-D"], "max_mean_fd_mm": 0.55, "min_minutes": 3.0},
    "cohort_size": {"participant_count": 9, "scan_count": 12, "region_count": 82, "site_count": 2}
    | {"group_sizes": {"a": 4, "b": 5}, "exclusions": {"Motion.": 1}, "partly_excluded_count": 0},
    "graph_measures": {"measures": ["FC"], "densities": [0.1, 0.2], "uses_networks": True},
    "graph_coupling": {"scan_count": 12},
    "inference": {"target": "age", "classes": [], "confounds": ["site"], "covariates": []}
    | {"interaction": None, "interaction_classes": [], "families": ["fc edges"], "networks": []}
    | {"correction_count": 0}
    | dict.fromkeys(["within_participants", "adjusts_mean_fc", "has_clusters"], False)
    | {"has_variance_groups": True},
    "inference_harmonization": {"covariates": ["age"]},
    "edge_weights": {"model": "dsbgm"},
    "balance": {"tested": True},
    "bebop_maps": {"preset": "default", "sampling_seconds": 2.0},
    "bebop_directions": {"surrogates": 16, "connected_pairs": 40, "network_pairs": 3}
    | {"permutations": 1000},
    "bebop_edges": {"count": 10, "permutations": 1000, "resamples": 50, "adjusted_for": ["age"]},
    "prediction": EXPERIMENT | {"target": "age", "task": "regression", "covariates": ["sex"]},
    "reconstruction": EXPERIMENT,
    "application": {"analysis": "age", "models": ["dsbgm"], "folds": 5},
    "cohort": {"min_regions": 0.8, "dropped_regions": 0, "near_duplicates": 0},
    "score_adjustment": {"confounds": ["site", "mean_fd"], "covariates": ["sex"]},
    "saliency": {"model": "dsbgm"},
    "confound_models": {"confounds": ["site-only", "motion-only"]},
    "permutation_test": {"permutations": 1000},
}


def iterate_recorded_steps():
    """Yield the name and the parameters' source of each step that a workflow can record."""

    def is_steps(node):
        return getattr(node, "id", getattr(node, "attr", None)) == "steps"

    def get_assignments(node):
        if isinstance(node, ast.keyword) and node.arg == "steps":
            return [(ast.Name("steps"), node.value)]
        if isinstance(node, ast.FunctionDef) and node.name.endswith("_steps"):
            return [(ast.Name("steps"), node.body[-1].value)]
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple):
            return zip(getattr(node.targets[0], "elts", []), node.value.elts, strict=False)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            return [(getattr(node, "target", None) or node.targets[0], node.value)]
        return []

    directories = (Path(package.__file__).parent for package in (imaging, qc, workflows))
    for path in (path for directory in directories for path in directory.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for target, value in get_assignments(node):
                if isinstance(target, ast.Subscript) and is_steps(target.value):
                    yield ast.literal_eval(target.slice), value
                elif is_steps(target) and isinstance(value, ast.Dict):
                    yield from zip(map(ast.literal_eval, value.keys), value.values, strict=True)


def render_step(name, parameters, **settings):
    context = {"settings": SETTINGS | settings, "software": SOFTWARE, "atlases": ["DK82"]}
    return " ".join(describe_steps({name: parameters}, task="regression", **context))


def add_run(root, number, steps, **record_options):
    add_record(root, "func", f"sub-{number}", StageResult([], steps=steps), **record_options)


def render_citation(root):
    write_citation(root)
    return (root / "logs" / "CITATION.md").read_text(encoding="utf-8")


def test_load_macros_covers_every_recorded_step():
    steps = list(iterate_recorded_steps())
    assert {name for name, _ in steps} == set(load_macros()) - {
        "preprocessing",
        "analysis",
        "models",
    }
    for name, source in steps:
        text = render_step(name, STEP_PARAMETERS.get(name, {}))
        assert text.endswith(".") and UNDESCRIBED not in text, name
        assert not re.search(r" [.,;]|\.\.|None", text), text
        if isinstance(source, ast.Dict):
            assert set(STEP_PARAMETERS.get(name, {})) <= set(map(ast.literal_eval, source.keys)), (
                name
            )


def test_load_references_matches_cited_keys():
    source = "".join(
        f.read_text("utf-8") for f in BOILERPLATE_DIRECTORY.iterdir() if f.name.endswith(".j2")
    )
    assert set(re.findall(r'[@"]([a-z]+\d{4})\b', source)) == set(load_references())
    assert load_references()["lopezpintado2009"].short_citation == "López-Pintado and Romo, 2009"
    assert load_references()["power2012"].short_citation == "Power et al., 2012"


@pytest.mark.parametrize(
    ("name", "changes", "expected", "unexpected"),
    [
        ("temporal_filter", {}, "band-pass filtered from 0.01 to 0.16 Hz", "Nyquist"),
        ("temporal_filter", {"high_hz": 0, "above_nyquist": True}, "high-pass", "band-pass"),
        ("temporal_filter", {"high_hz": 0, "low_hz": 0}, "linearly detrended.", "filter"),
        ("confound_regression", {}, "five CompCor components", "cosines"),
        ("confound_regression", {}, "parameters with temporal derivatives", "global"),
        ("censoring", {"fd_threshold_mm": 0}, "DVARS", "framewise"),
        ("regional_signals", {}, "without the 7% that", "modified"),
        ("regional_signals", {"signal": "mean"}, "the mean of its voxels", "trimmed"),
        ("normalisation", {}, "affine", "warp"),
        ("brain_extraction", {}, "deepbet 9.8.7", "input"),
        ("task", {}, "not regressed out", "convolved"),
        ("tracking", {}, "2,000,000 seeds", "e+06"),
        ("tracking", {"tissue_classes": False}, "ended where FA fell", "CSF"),
        ("bebop_edges", {"permutations": 0}, "adjustment for age", "p-values"),
    ],
)
def test_describe_steps_text_follows_parameters(name, changes, expected, unexpected):
    text = render_step(name, STEP_PARAMETERS[name] | changes)
    assert expected in text
    assert unexpected not in text


def test_describe_steps_models_lists_only_trained_models():
    names = ["dsbgm-no-bue", "tbne-absolute", "tbne-positive"]
    text = render_step("models", {"names": names, "tuned": False})
    assert "omitted the balanced-unbalanced head." in text
    assert text.endswith("implementations of t-BNE [@cao2017] on absolute and positive FC.")
    assert "published design" in render_step(
        "models", {"names": ["dsbgm"], "tuned": False}, preset="paper"
    )
    assert "published design" not in text


def test_describe_steps_unknown_step_is_named():
    assert render_step("despiking", {"z": 4}) == f"{UNDESCRIBED} despiking (z = 4)."


def test_write_citation_omits_skipped_steps_and_failed_scans(tmp_path):
    add_run(tmp_path, 1, {"censoring": STEP_PARAMETERS["censoring"]})
    add_run(tmp_path, 2, {"echo_combination": {"echoes": 3}}, status="failed")
    text = render_citation(tmp_path)
    bibtex = (tmp_path / "logs" / "CITATION.bib").read_text("utf-8")
    assert "over 0.5 mm were censored." in text
    assert "PyTorch 9.8.7" in text
    assert not re.search("echoes|Slice timing|Diffusion| of 2", text)
    assert set(re.findall(r"^@\w+\{(\w+)", bibtex, re.MULTILINE)) == set(
        re.findall(r"@(\w+)", text)
    )


def test_write_citation_differing_scans_are_counted(tmp_path):
    for number, fwhm_mm in enumerate([6.0, 6.0, 8.0]):
        timing = {"slice_timing": {}} if number == 2 else {}
        software = SOFTWARE | {"connectomap": f"0.{9 + number // 2}.0"}
        add_run(tmp_path, number, timing | {"smoothing": {"fwhm_mm": fwhm_mm}}, software=software)
    text = render_citation(tmp_path)
    assert (
        "Lanczos interpolation (1 of 3 runs). The series was smoothed with a Gaussian kernel of "
        "6 or 8 mm full width at half maximum (values differ between runs)."
    ) in text
    assert "connectomap 0.9.0" in text
    assert "connectomap 0.10.0" in text


def test_write_citation_after_rerun_reads_only_changed_records(tmp_path, monkeypatch):
    for number in range(5):
        add_run(tmp_path, number, {"smoothing": {"fwhm_mm": 6.0}})
    assert "kernel of 6 mm" in render_citation(tmp_path)
    read_paths, read_record = [], methods.read_record
    monkeypatch.setattr(
        methods, "read_record", lambda path: read_paths.append(path) or read_record(path)
    )
    add_run(tmp_path, 3, {"smoothing": {"fwhm_mm": 8.0}})
    assert "kernel of 6 or 8 mm" in render_citation(tmp_path)
    assert read_paths == [get_record_path(tmp_path, "func", "sub-3")]
    read_paths[0].unlink()
    assert "kernel of 6 mm" in render_citation(tmp_path)


def test_write_citation_stale_write_is_corrected(tmp_path, monkeypatch):
    add_run(tmp_path, 1, {})
    write = methods.write_text

    def write_after_another_job(path, text):
        monkeypatch.setattr(methods, "write_text", write)
        add_run(tmp_path, 2, {"slice_timing": {}})
        write_citation(tmp_path)
        write(path, text)

    monkeypatch.setattr(methods, "write_text", write_after_another_job)
    assert "(1 of 2 runs)" in render_citation(tmp_path)


def test_write_citation_overwritten_by_other_jobs_terminates(tmp_path, monkeypatch):
    add_run(tmp_path, 1, {"slice_timing": {}})
    count_variants, other_numbers = methods._count_directory_variants, iter(range(2, 10))

    def count_while_another_job_finishes(root):
        variant_counts = count_variants(root)
        with monkeypatch.context() as patch:
            patch.setattr(methods, "_count_directory_variants", count_variants)
            add_run(root, next(other_numbers), {})
            write_citation(root)
        return variant_counts

    monkeypatch.setattr(methods, "_count_directory_variants", count_while_another_job_finishes)
    assert "(1 of 3 runs)" in render_citation(tmp_path)


def test_write_citation_fifty_concurrent_jobs_covers_all_scans(tmp_path):
    def run_job(number):
        add_run(tmp_path, number, {"slice_timing": {}} if number % 5 else {})
        write_citation(tmp_path)

    with ThreadPoolExecutor(50) as pool:
        list(pool.map(run_job, range(50)))
    assert "(40 of 50 runs)" in (tmp_path / "logs" / "CITATION.md").read_text(encoding="utf-8")


def test_describe_analysis_markup_in_target_is_escaped():
    target = "<b>x</b> *y* _z_ [@power2012] ![](http://a/b) \\ $1$"
    steps = {"prediction": STEP_PARAMETERS["prediction"] | {"target": target}}
    summary = {"steps": steps, "settings": SETTINGS, "software": SOFTWARE, "atlas": "A"}
    text = describe_analysis(summary | {"task": "regression", "files": []}, {})
    assert target in text.paragraphs[1].plain_text
    assert r"&lt;b&gt;x&lt;/b&gt; \*y\* \_z\_ \[\@power2012\] !\[\](http://a/b)" in text.markdown
    assert "power2012" not in text.bibtex
