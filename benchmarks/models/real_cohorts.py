"""Loading of the real test cohorts."""

import numpy as np
import pandas as pd

from bids_app.models.scans import Run, Scan


def load_real_cohort(data_directory, name):
    """Return the scans and the phenotypes of a real cohort. A constant region is missing."""
    directory = data_directory / "cohorts" / name
    table = pd.read_csv(directory / "participants.tsv", sep="\t")
    arrays = dict(np.load(directory / "data.npz"))
    runs = [()] * len(table)
    if "ts" in arrays:
        series = np.split(arrays["ts"].astype(np.float32), np.cumsum(arrays["lengths"])[:-1])
        series = [np.where(run.any(0), run, np.nan) for run in series]
        runs = [(Run(run, seconds),) for run, seconds in zip(series, arrays["tr"], strict=True)]
    fc = arrays["fc"] if "fc" in arrays else [np.corrcoef(run.T) for run in series]
    sc = arrays.get("sc", [None] * len(table))
    fc = np.asarray(fc, np.float32)
    return list(map(Scan, fc, sc, runs, table["participant_id"])), table
