"""Cohorts with only a design: participants, groups and a target."""

import numpy as np
import pandas as pd

from bids_app.evaluation.cohort import Cohort
from bids_app.models.scans import Scan


def make_cohort(y_true, participants=None, groups=None, fcs=None, **columns):
    """Return a cohort whose target is categorical if `y_true` is text."""
    y_true = np.asarray(y_true)
    participants = np.arange(len(y_true)) if participants is None else participants
    groups = [None] * len(y_true) if groups is None else map(str, groups)
    fcs = [np.eye(2)] * len(y_true) if fcs is None else fcs
    scans = [
        Scan(fc, person=str(participant), group=group)
        for fc, participant, group in zip(fcs, participants, groups, strict=True)
    ]
    table = {"participant_id": list(map(str, participants)), "truth": y_true}
    table = pd.DataFrame(table | {"mean_fd": np.nan, "site": np.nan} | columns)
    regions = pd.DataFrame({"name": [f"region{index}" for index in range(len(fcs[0]))]})
    classes = tuple(map(str, np.unique(y_true))) if y_true.dtype.kind == "U" else ()
    return Cohort(scans, table, regions, "Toy", "target", classes)


def make_labels(codes):
    return np.array(list("abcd"))[np.asarray(codes, int)]
