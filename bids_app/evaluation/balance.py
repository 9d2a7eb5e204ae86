"""Structural balance of signed FC, and its association with the target."""

import numpy as np
import pandas as pd

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.nuisance import build_cohort_design
from bids_app.statistics.glm import fit_glm
from bids_app.statistics.permutations import DesignError

ORDERS = (1, 2, 3)
# The distinct tested columns of `compute_balance`, as the measure and order of `balance.tsv`.
MEASURES = {f"{kind}_{order}": (kind, order) for kind in ("share", "ratio") for order in ORDERS}
TEST_COLUMNS = ["estimate", "ci_low", "ci_high", "effect_size", "t", "p", "p_fdr", "p_fwe"]
MAX_MEAN_FC_DEGREE = 3  # balance is a monotonic but strongly nonlinear function of mean FC
PARTICIPANTS_PER_DEGREE = 10


def count_paths(fc: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the balanced and the unbalanced simple paths of 1, 2 and 3 edges.

    A path is balanced if it has an even number of negative edges.
    """
    signs = np.sign(np.nan_to_num(fc)).astype(np.float32)
    np.fill_diagonal(signs, 0)
    total, signed = _sum_over_paths(np.abs(signs)), _sum_over_paths(signs)
    return (total + signed) / 2, (total - signed) / 2


def compute_balance(cohort: Cohort) -> pd.DataFrame:
    """Return each scan's balanced fraction and balanced/unbalanced ratio of each order.

    `ratio_pn`, the positive/negative ratio, equals `ratio_1`. Without a negative edge, ratios are
    infinite.

    Parameters
    ----------
    cohort : Cohort
        Scans with FC.

    Returns
    -------
    DataFrame
        A row for each scan, with the columns of `MEASURES` and `ratio_pn`.
    """
    balanced, unbalanced = np.stack([count_paths(scan.fc) for scan in cohort.scans], axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        fractions, ratios = balanced / (balanced + unbalanced), balanced / unbalanced
    table = pd.DataFrame(np.hstack([fractions, ratios]), columns=list(MEASURES))
    return table.assign(ratio_pn=table["ratio_1"])


def compare_balance(
    cohort: Cohort,
    balance: pd.DataFrame,
    permutation_count: int,
    seed: int,
    *,
    adjust_mean_fc: bool = True,
) -> pd.DataFrame:
    """Test each class against the first, or the slope on a numeric target.

    Parameters
    ----------
    cohort : Cohort
        Its covariates and confounds are adjusted for.
    balance : DataFrame
        From `compute_balance`. An infinite ratio excludes that scan from that test.
    permutation_count, seed : int
        Number and seed of the permutations for `p_fwe`.
    adjust_mean_fc : bool
        Whether to adjust for a polynomial of each scan's mean FC as well.

    Returns
    -------
    DataFrame
        A row for each measure and class. The `ratio_pn` rows are copies of `ratio` at order 1 and
        do not count in the corrections. Without a target only the means are set; where a test is
        impossible, `note` gives the cause.
    """
    values = balance[list(MEASURES)].replace(np.inf, np.nan)
    table = _compute_means(cohort, values).reindex(
        columns=[
            *("measure", "order", "class", "against", "mean", "mean_against"),
            *(*TEST_COLUMNS, "people", "adjusted_for", "note", "resampling"),
        ]
    )
    if cohort.target is not None:
        try:
            mean_fc_terms = build_mean_fc_terms(cohort) if adjust_mean_fc else None
            design = build_cohort_design(cohort, mean_fc_terms)
        except DesignError as error:
            table["note"] = str(error)
        else:
            result = fit_glm(values.to_numpy(), design, permutation_count, seed)
            tests = result.table.query("test == 't'").sort_values("feature", kind="stable")
            tests = tests.reset_index(drop=True)
            table[TEST_COLUMNS] = tests[TEST_COLUMNS]
            table["people"] = tests["participant_count"].fillna(table["people"]).astype(int)
            terms = [term for term in design.nuisance_terms if not term.startswith("mean_fc^")]
            table["adjusted_for"] = ", ".join(terms) or None
            table["note"] = result.skip_reason
            table["resampling"] = tests["resampling"]
    sign_ratios = table.query("measure == 'ratio' and order == 1").assign(measure="ratio_pn")
    return pd.concat([table, sign_ratios], ignore_index=True)


def _sum_over_paths(edges: np.ndarray) -> np.ndarray:
    """Sum the product of the edges over the simple paths of each order, each path once."""
    squared = (edges @ edges).astype(float)  # integers, which float32 holds exactly
    degree = np.abs(edges).sum(1)
    backtracking = np.sum(edges * (degree[:, None] + degree - 1), dtype=float)
    third_order = squared.sum(0) @ edges.sum(1) - np.sum(squared * edges.T) - backtracking
    return np.array([edges.sum(dtype=float), squared.sum() - squared.trace(), third_order]) / 2


def build_mean_fc_terms(cohort: Cohort) -> pd.DataFrame:
    """Return powers of the mean off-diagonal FC, as many as the sample size supports."""
    edge_mask = ~np.eye(len(cohort.regions), dtype=bool)
    mean_fc = np.array([np.nanmean(scan.fc[edge_mask], dtype=float) for scan in cohort.scans])
    degree = np.clip(cohort.participant_count // PARTICIPANTS_PER_DEGREE, 1, MAX_MEAN_FC_DEGREE)
    powers = {f"mean_fc^{power}": mean_fc**power for power in range(2, degree + 1)}
    return pd.DataFrame({"mean_fc": mean_fc} | powers)


def _compute_means(cohort: Cohort, values: pd.DataFrame) -> pd.DataFrame:
    """Return the unadjusted means over participants of each measure, by class."""

    def average_participants(label: str | None) -> pd.DataFrame:
        mask = np.ones(len(values), bool) if label is None else cohort.table["truth"] == label
        return values[np.asarray(mask)].groupby(cohort.participant_indices[mask]).mean()

    reference = cohort.classes[0] if cohort.classes else None
    means = {label: average_participants(label) for label in cohort.classes or [None]}
    rows = []
    for column, (measure, order) in MEASURES.items():
        for label in cohort.classes[1:] or [None]:
            case, control = means[label][column].dropna(), means[reference][column].dropna()
            rows.append(
                {
                    "measure": measure,
                    "order": order,
                    "class": label,
                    "against": reference,
                    "mean": case.mean(),
                    "mean_against": control.mean() if cohort.classes else np.nan,
                    "people": len(case.index.union(control.index)),
                }
            )
    return pd.DataFrame(rows)
