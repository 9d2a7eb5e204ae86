"""One T1w and BOLD participant end to end, compared with ANTs, nilearn and scikit-fda."""

import numpy as np
import pandas as pd

from benchmarks.harness import COMMAND, DATA, THREADS, BenchmarkRow, run_command, run_peer
from bids_app.atlases import find_atlas, load_atlas, load_template
from bids_app.io.files import read_json
from bids_app.io.images import write_volume

STUDY = DATA / "images/bids/studyforrest"
TEMPLATE, REGION_COUNT = "MNI152NLin2009cAsym", 82


def run_connectomap(directory):
    options = ("--nprocs", THREADS, "--device", "cpu")
    cost = run_command(COMMAND, STUDY, directory, "participant", *options)
    return pd.read_csv(
        next(directory.rglob("*pearsoncorrelation_relmat.tsv")), sep="\t", index_col=0
    ).to_numpy(), cost


def run_peer_pipeline(directory):
    """Run the peer pipeline, with the brain mask and confounds that connectomap wrote."""
    template, atlas = directory / "template.nii", directory / "atlas.nii"
    write_volume(template, load_template(TEMPLATE))
    write_volume(atlas, load_atlas(find_atlas("DK82"), TEMPLATE, directory / "cache").labels)
    t1w, bold = (next(STUDY.rglob(f"*_{suffix}.nii.gz")) for suffix in ("T1w", "bold"))
    mask, table = (
        next(directory.rglob(pattern)) for pattern in ("*_mask.nii.gz", "*confounds_timeseries.tsv")
    )
    regressors = read_json(table.with_suffix(".json"))["Regressors"]
    np.save(directory / "confounds.npy", pd.read_csv(table, sep="\t")[regressors].bfill())
    cost = run_peer(
        "bold_chain", t1w, mask, bold, template, atlas, directory / "confounds.npy", directory
    )
    return np.load(directory / "chain.npz"), cost


def describe_homotopic_fc(fc):
    interhemispheric = fc[: REGION_COUNT // 2, REGION_COUNT // 2 :]
    homotopic = np.eye(len(interhemispheric), dtype=bool)
    homotopic_fc = np.nanmean(interhemispheric[homotopic])
    return f"homotopic FC {homotopic_fc:.2f}, others {np.nanmean(interhemispheric[~homotopic]):.2f}"


def compute_agreement(first, second):
    edges = np.triu_indices(REGION_COUNT, 1)
    return pd.Series(first[edges]).corr(pd.Series(second[edges]))


def run_benchmark(directory):
    stage = ("A whole participant (T1w + BOLD)", "studyforrest")
    fc, cost = run_connectomap(directory)
    peer_results, peer_cost = run_peer_pipeline(directory)
    agreement = compute_agreement(fc, peer_results["fc"])
    matched_agreement = compute_agreement(fc, peer_results["same_confounds"])
    accuracy = (
        f"{describe_homotopic_fc(peer_results['fc'])}; r = {agreement:.2f} with connectomap, and "
        f"{matched_agreement:.2f} with its confounds"
    )
    yield BenchmarkRow(*stage, "connectomap", cost, describe_homotopic_fc(fc))
    yield BenchmarkRow(*stage, "ANTs, nilearn, scikit-fda, junifer", peer_cost, accuracy)
