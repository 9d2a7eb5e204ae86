"""Display labels of stages, models and columns, and text formatting for the reports."""

import math

from bids_app.qc.metrics import QUALITY_METRICS

STAGE_LABELS = {"anat": "T1w", "func": "BOLD", "dwi": "Diffusion"}
STATUS_ORDER = ("fail", "excluded", "check", "pass")

BEBOP_MODEL = "bebop"  # not imported from `models.registry`, which loads torch
MODEL_LABELS = {
    "dsbgm": "DSBGM",
    "dsbgm-network": "DSBGM's network",
    BEBOP_MODEL: "BEBOP",
    "constant": "a constant predictor",
    "tangent-ridge": "the tangent ridge",
    "mean-sc": "the mean SC",
    "site-only": "site alone",
    "motion-only": "head motion alone",
    "duration-only": "scan duration alone",
    "missing-regions-only": "the missing regions alone",
    "t1w-availability-only": "T1w availability alone",
    "covariates-only": "the covariates alone",
}

CONFOUND_LABELS = {
    "site": "site",
    "mean_fd": "head motion",
    "minutes": "scan duration",
    "missing_regions": "missing regions",
    "without_t1w": "T1w availability",
}

MEASURE_LABELS = {"fc": "FC", "sc": "SC", "direction": "direction"}
FAMILY_LABELS = {
    "edges": "{} edges",
    "networks": "{} network pairs",
    "whole_brain": "whole-brain graph measures of {}",
    "regions": "regional graph measures of {}",
    "coupling": "coupling measures",
}

COLUMN_LABELS = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "precision": "Precision",
    "f1": "F1",
    "brier": "Brier score",
    "mae": "Mean absolute error",
    "r": "Correlation r",
    "r2": "R²",
    "demeaned_r": "Demeaned r",
    "top1": "Top-1 identification",
    "avgrank": "Average rank",
    "participant_id": "Participant",
    "session_id": "Session",
    "ci_low": "95% CI lower",
    "ci_high": "95% CI upper",
    "p": "p",
    "p_fdr": "p (FDR)",
    "p_fwe": "p (FWE)",
    "p_nbs": "p (NBS)",
    "p_study": "p (study-wide)",
    "t": "t",
    "region_a": "Region A",
    "region_b": "Region B",
    "network_a": "Network A",
    "network_b": "Network B",
    "effect_size_low": "95% CI lower",
    "effect_size_high": "95% CI upper",
    "feature_count": "Features",
    "significant_count": "Significant",
    "fdr_count": "Significant (FDR)",
    "participant_count": "Participants",
}


def get_column_label(name: str) -> str:
    """Return the display label of a table column, with its unit."""
    if name in QUALITY_METRICS:
        return QUALITY_METRICS[name].display_label
    return COLUMN_LABELS.get(name, name.replace("_", " ").capitalize())


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format a count with its noun: `1 scan`, `2 scans`."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_list(items: list[str], conjunction: str = "and", max_items: int = 12) -> str:
    """Join items as `a, b and c`. Items beyond `max_items` are only counted."""
    if len(items) > max_items:
        items = [*items[:max_items], f"{len(items) - max_items:,} more"]
    *leading, last = items or [""]
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def get_model_label(model: str, capitalize: bool = False) -> str:
    """Return the label of a model for use in a sentence."""
    name = MODEL_LABELS.get(model, model)
    return name[0].upper() + name[1:] if capitalize and model in MODEL_LABELS else name


def get_family_label(family: str) -> str:
    """Return the plural label of a family of tests, given as in `fc edges`."""
    measure, name = family.split()
    return FAMILY_LABELS[name].format(MEASURE_LABELS[measure])


def get_term_name(term: str) -> str:
    """Return the display name of a confound, of mean FC, or of a covariate."""
    return "mean FC" if term == "mean_fc" else CONFOUND_LABELS.get(term, term)


def get_term_names(confounds: list[str], covariates: list[str]) -> list[str]:
    """Return the display names of the nuisance terms."""
    return list(dict.fromkeys([*(CONFOUND_LABELS[name] for name in confounds), *covariates]))


def format_p_value(p: float) -> str:
    """Format a p-value, with four digits where two would round it to 0.05."""
    if math.isnan(p):
        return "not tested"
    return "p < 0.001" if p < 0.001 else f"p = {p:.{4 if f'{p:.2g}' == '0.05' else 2}g}"
