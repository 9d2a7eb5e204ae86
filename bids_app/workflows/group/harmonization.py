"""The ComBat-harmonized stack of FC, for export. No test or model reads it."""

from dataclasses import replace

import numpy as np

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.covariates import encode_covariates
from bids_app.io.connectomes.summaries import write_harmonized_stack
from bids_app.statistics.connectivity import extract_fc_edges
from bids_app.statistics.harmonization import harmonize_sites
from bids_app.workflows.group.analysis_writer import AnalysisWriter


def write_harmonized(cohort: Cohort, writer: AnalysisWriter) -> None:
    """Write the harmonized FC of a cohort with several sites.

    The covariates' effects are preserved. The target is not used, since that would inflate any
    later test of it.
    """
    if cohort.table["site"].nunique() < 2 or cohort.is_sc_only:
        return
    features = extract_fc_edges([scan.fc for scan in cohort.scans])
    covariates = encode_covariates(cohort.covariates.reindex(cohort.table.index))
    harmonized = harmonize_sites(features.values, cohort.table["site"], covariates.to_numpy(float))
    scans = []
    for scan, edges in zip(cohort.scans, harmonized, strict=True):
        fc = scan.fc.astype(np.float32)
        fc[features.edges] = fc.T[features.edges] = np.tanh(edges)
        scans.append(replace(scan, fc=fc, sc=None))
    write_harmonized_stack(
        writer.directory.path, replace(cohort, scans=scans), writer.directory.provenance
    )
    writer.steps["inference_harmonization"] = {"covariates": list(cohort.covariates)}
