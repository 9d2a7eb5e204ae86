"""Input datasets for the recipes of docs/usage.md."""

import json

import numpy as np
import pandas as pd

from bids_app.demo.phantom import load_dk82
from bids_app.demo.scanner import Protocol
from bids_app.demo.study import simulate_study
from bids_app.functional.strategies import MOTION_COLUMNS
from bids_app.imaging.volume import Volume
from bids_app.io.images import write_volume
from tests.io.cohorts import write_cohort, write_description

COUPLED_REGIONS = ["L_precentral", "L_lingual"]  # in the preprocessed run


def write_inputs(directory):
    simulate_study(directory / "study", 1, Protocol(volumes=100))
    _write_fmriprep(directory / "fmriprep")
    write_volume(directory / "atlas-Hammers83_dseg.nii.gz", load_dk82().labels)
    load_dk82().table[["index", "name"]].to_csv(directory / "atlas-Hammers83_dseg.csv", index=False)
    for name, first_index, participant_count in [("xcp_d", 1, 20), ("newcomers", 21, 4)]:
        root = directory / name
        table = write_cohort(root, participant_count, first_index, with_sc=name == "xcp_d")
        table["sex"] = [*"MMFF"] * (participant_count // 4)
        table = table.rename(columns={"group": "diagnosis"})
        table.to_csv(root / "participants.tsv", sep="\t", index=False)


def _write_fmriprep(root, volume_count=160):
    rng, atlas = np.random.default_rng(0), load_dk82()
    labels = atlas.labels.data[::4, ::4, ::4]
    data = rng.normal(1000, 5, (*labels.shape, volume_count)).astype(np.float32)
    coupled = atlas.table.set_index("name").loc[COUPLED_REGIONS, "index"]
    data[np.isin(labels, coupled)] += rng.normal(0, 5, volume_count).astype(np.float32)
    grid = atlas.labels.voxel_to_world @ np.diag([4, 4, 4, 1])
    run = write_description(root, "fMRIPrep") / "sub-01/func/sub-01_task-rest"
    image = run.with_name(f"{run.name}_space-MNI152NLin2009cAsym_desc-preproc_bold.nii")
    write_volume(image, Volume(data.astype(np.int16), grid))
    image.with_suffix(".json").write_text(json.dumps({"RepetitionTime": 2}))
    columns = [*MOTION_COLUMNS, "white_matter", "csf", "global_signal"]
    confounds = pd.DataFrame(rng.normal(0, 1e-4, (volume_count, 9)), columns=columns)
    confounds.to_csv(f"{run}_desc-confounds_timeseries.tsv", sep="\t", index=False)
