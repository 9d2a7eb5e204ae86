"""Synthetic output directories, in the formats of the participant and group levels."""

import numpy as np
import pandas as pd
from scipy import ndimage

from bids_app.io.analyses import AnalysisDirectory
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.records import ProvenanceRecord, write_record
from bids_app.io.tables import write_table
from bids_app.qc.checks import QCCheck, QCStatus, StageResult

MARKUP = "</script><img src=x onerror=\"document.title='hacked'\">"
PACKAGES = ("python", "torch", "numpy", "scipy", "nibabel", "scikit-learn", "deepbet", "abagen")
SOFTWARE = {"connectomap": "0.1.0"} | dict.fromkeys(PACKAGES, "9.8.7")
PASSING_CHECKS = [QCCheck("Head motion", QCStatus.PASS, "Mean FD is 0.11 mm.")]


def make_atlas_table(count=12, coordinates=True, first="region0"):
    """Hemispheres and lobes alternate, so that the order by lobe differs from the atlas's."""
    rows = np.arange(count)
    table = pd.DataFrame({"index": rows + 1, "name": [first, *(f"region{i}" for i in rows[1:])]})
    if not coordinates:
        return table.reindex(columns=[*table, "hemisphere", "x", "y", "z", "lobe"])
    centers = np.random.default_rng(0).uniform([10, -80, -20], [50, 40, 50], (count, 3))
    return table.assign(
        hemisphere=np.where(rows % 2, "L", "R"),
        x=centers[:, 0] * np.where(rows % 2, -1, 1),
        y=centers[:, 1],
        z=centers[:, 2],
        lobe=np.resize(["temporal", "frontal", "parietal"], count),
    )


def make_symmetric_matrix(count, seed=0):
    return np.corrcoef(np.random.default_rng(seed).normal(size=(count, 8)))


def make_plot_data(stage, count=12, volumes=60):
    """Return plot data of a disk with folded white matter, which compresses like a brain."""
    rng = np.random.default_rng(0)
    radius = np.broadcast_to(np.hypot(*np.mgrid[-72:72, -72:72]), (6, 144, 144))
    folds = ndimage.gaussian_filter(rng.normal(size=radius.shape), (0, 2, 2))
    tissue = np.select([radius > 62, radius > 59, folds < 0], [0, 1, 2], 3).astype(np.uint8)
    t1w = (tissue * (300 + 20 * rng.normal(size=radius.shape))).astype(np.float16)
    common = {"t1w": t1w, "tissue": tissue}
    if stage == "anat":
        regions = (tissue == 2) * (1 + np.arange(144) * count // 144)
        return common | {"mask": tissue > 0, "regions": regions, "normalised": t1w, "template": t1w}
    common |= {"epi": t1w[:, ::-1], "epi_uncorrected": t1w, "fd": rng.gamma(2, 0.1, volumes)}
    if stage == "dwi":
        lines = rng.normal(0, 3, (200, 20, 3)).cumsum(1)
        return common | {"colour_fa": t1w[..., None] * [1e-3, 0, 5e-4], "streamlines": lines}
    censored = np.arange(volumes) % 25 == 7
    carpet = rng.normal(size=(300, volumes)).astype(np.float16)
    return common | {
        "repetition_time": np.array(2.0),
        "dvars": rng.gamma(20, 1, volumes),
        "censored": censored,
        "carpet": carpet,
        "carpet_clean": carpet,
        "carpet_tissue": np.arange(300) % 3 + 1,
        "curves": np.where(censored, np.nan, carpet[:60]),
        "curves_depth": np.linspace(0.5, 0.1, 60),
        "curves_kept": np.arange(60) < 48,
        "curves_region": np.array("region1"),
    }


def add_record(root, stage, name, result, status="done", outputs=(), software=SOFTWARE):
    record = ProvenanceRecord(
        stage=stage,
        name=name,
        status=status,
        result=result,
        settings={"fd_threshold": 0.5, "min_coverage": 0.5},
        atlases=["A"],
        sources=[f"{name}.nii.gz"],
        outputs=[path.relative_to(root).as_posix() for path in outputs],
        software=software,
        seconds=1.0,
    )
    write_record(root, record)
    return record


def add_scan(root, stage, name, regions, checks=PASSING_CHECKS, arrays=None):
    """Write a completed scan whose FC is `make_symmetric_matrix(len(regions))`."""
    write_table(root / "atlas-A_dseg.tsv", regions)
    writer, names = DerivativeWriter(root, stage, name), regions["name"].tolist()
    if stage == "func":
        writer.write_matrix(OutputSuffix.FC, make_symmetric_matrix(len(names)), names, atlas="A")
        writer.write_table(
            OutputSuffix.COVERAGE, pd.DataFrame({"Node": names, "coverage": 0.9}), atlas="A"
        )
    if stage == "dwi":
        writer.write_matrix(
            OutputSuffix.SC_COUNT,
            (30 ** (1 + make_symmetric_matrix(len(names)))).round(),
            names,
            atlas="A",
        )
    arrays = make_plot_data(stage, len(names)) if arrays is None else arrays
    result = StageResult(checks, {"mean_fd": 0.11}, {}, arrays)
    return add_record(root, stage, name, result, outputs=writer.output_paths)


def add_participant(root, regions, name="sub-01"):
    for stage, entities in (("anat", ""), ("func", "_task-rest"), ("dwi", "")):
        add_scan(root, stage, name + entities, regions)


def add_analysis(
    root,
    regions,
    participant_count=40,
    classes=("control", "patient"),
    chance_p=0.001,
    chance_low=-0.1,
    ridge=(0.05, 0.01),
    site_p=0.5,
    target="diagnosis",
):
    """Write a complete analysis. `ridge` is (difference, p) of DSBGM against the tangent ridge."""
    rng, writer = np.random.default_rng(0), AnalysisDirectory(root / "group" / "analysis")
    task, metric = ("classification", "auc") if classes else ("regression", "mae")
    participant_ids = [f"sub-{i:02}" for i in range(1, participant_count + 1)]
    y_true = (
        np.resize(classes, participant_count) if classes else rng.uniform(20, 80, participant_count)
    )
    scans = pd.DataFrame({"participant_id": participant_ids, "session_id": None, "truth": y_true})
    scans = scans.assign(
        name=[f"{i}_task-rest" for i in participant_ids],
        mean_fd=rng.uniform(0.1, 0.2, participant_count),
    )
    scans.loc[3, "mean_fd"] = 0.54
    models = ["dsbgm", "constant", "tangent-ridge", "site-only"]
    summary = {"target": target, "task": task, "classes": list(classes), "atlas": "A"}
    summary |= {"people": participant_count, "scans": participant_count, "software": SOFTWARE}
    summary["settings"] = {"random_seed": 0, "preset": "default"}
    summary |= {"skipped": {}, "warnings": [], "applied": None, "models": models[:1]}
    summary["files"] = []
    summary["steps"] = {"saliency": {"model": "dsbgm"}}
    writer.write_summary(summary | {"references": models[1:3], "confounds": models[3:]})

    tests = [
        ("dsbgm", "chance", 0.2, chance_p),
        ("site-only", "chance", 0.1, site_p),
        ("dsbgm", "constant", 0.2 if classes else -3, chance_p),
        ("dsbgm", "tangent-ridge", *ridge),
    ]
    comparisons = pd.DataFrame(tests, columns=["model", "against", "difference", "p"])
    interval = {"mean": 0.712, "sd": 0.1, "ci_low": 0.601, "ci_high": 0.823}
    sc_scores = [(m, k) for m in ("dsbgm", "mean-sc") for k in ("r", "demeaned_r", "top1")]
    balance = {
        f"{measure}_{k}": rng.random(participant_count)
        for measure in ("share", "ratio")
        for k in (1, 2, 3)
    }
    balance["ratio_1"][0] = np.inf
    names, ranks = regions["name"], np.arange(1, len(regions) + 1)
    saliency = pd.DataFrame({"region": names, "saliency": 1 / ranks, "stability": 1, "rank": ranks})
    losses = {"epoch": range(9), "training_loss": 1 / ranks[:9], "validation_loss": 0.5}
    tables = {
        "scans": scans,
        "regions": regions,
        "excluded": pd.DataFrame(
            {
                "participant_id": ["sub-x"],
                "name": "sub-x_task-rest",
                "reason": "Excessive head motion.",
            }
        ),
        "scores": pd.DataFrame({"model": models, "metric": metric} | interval),
        "reconstruction": pd.DataFrame(sc_scores, columns=["model", "metric"]).assign(**interval),
        "comparisons": comparisons.assign(task=task, metric=metric, ci_low=chance_low),
        "predictions": pd.concat(_make_predictions(scans, classes, model, rng) for model in models),
        "curves": pd.DataFrame({"model": "dsbgm", "repeat": 0, "fold": 0} | losses),
        "saliency": pd.concat(
            saliency.assign(**{"class": class_name}) for class_name in classes or [target]
        ),
        "balance": pd.DataFrame({"measure": ["share"], "order": 1, "p": 0.2}),
        "balance_scans": scans[["participant_id"]].assign(**{"class": y_true}, **balance),
        "edges": pd.DataFrame(
            {"class": classes[-1] if classes else None, "from": names[:4].tolist()}
            | {"to": names[4:8].tolist(), "weight": [2, 1, -1, -2], "stability": 0.5}
            | {"p": [0.01, 0.3, 0.6, 0.9]}
        ),
    }
    for name, table in tables.items():
        writer.write_table(name, table, "")
    fc = make_symmetric_matrix(len(regions))
    scs = {"mean_sc": 30 ** (1 + fc), "mean_predicted_sc": 28 ** (1 + fc)}
    writer.write_arrays("matrices", {"mean_fc": fc, "motion_fc": fc / 5, "distance": 90 - fc} | scs)
    maps = rng.random((2, *fc.shape))
    directed = {"maps": maps, "directions": maps - maps.mT, "difference": maps[1] - maps[0]}
    writer.write_arrays("bebop", {"groups": np.array(classes[:2] or ["low", "high"])} | directed)
    _write_quality(root, scans, rng)
    return writer.path


def _make_predictions(scans, classes, model, rng):
    table = scans[["participant_id", "truth"]].assign(model=model, repeat=0)
    table["fold"] = np.arange(len(scans)) * 5 // len(scans)
    if not classes:
        return table.assign(prediction=scans["truth"] + rng.normal(0, 9, len(scans)))
    probabilities = rng.random((len(scans), len(classes)))
    probabilities += 0.4 * (scans["truth"].to_numpy()[:, None] == np.array(classes))
    columns = {
        f"probability_{name}": probabilities[:, i] / probabilities.sum(1)
        for i, name in enumerate(classes)
    }
    return table.assign(prediction=np.array(classes)[probabilities.argmax(1)], **columns)


def _write_quality(root, scans, rng):
    rows = scans.drop(columns="truth").assign(status="done", verdict="pass", reason=None)
    rows["included"] = True
    metrics = ("tsnr", "coverage", "minutes", "coregistration", "max_fd", "mean_dvars", "brain_ml")
    stages = [
        rows.assign(stage=stage, **{name: rng.uniform(1, 2, len(rows)) for name in metrics})
        for stage in ("anat", "func", "dwi")
    ]
    write_table(root / "group" / "quality.tsv", pd.concat(stages))
