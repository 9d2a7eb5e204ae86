"""Tests of families of features against the target, and their correction across families."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from bids_app.evaluation.families import Family
from bids_app.evaluation.nuisance import build_cohort_design
from bids_app.statistics.design import Design
from bids_app.statistics.glm import fit_glm
from bids_app.statistics.permutations import ALPHA, DesignError

# The columns of the tables in `statistics/`, after those that identify a feature.
TEST_COLUMNS = [
    *("estimate", "effect_size", "t", "p", "p_fdr", "p_fwe", "p_nbs", "ci_low", "ci_high"),
    *("effect_size_low", "effect_size_high", "class", "against", "interaction_class"),
    *("test", "f", "df", "variance_inflation", "participant_count", "resampling"),
]


@dataclass(frozen=True)
class FamilyResult:
    """The tests of one family.

    Attributes
    ----------
    tests : DataFrame
        A row for each contrast and feature: `measure`, the family's labels and `TEST_COLUMNS`.
    summary : DataFrame
        A row for each test statistic and family-wise correction; see `summarize_families`.
    design : Design
    skip_reason : str or None
        Why there are no family-wise p-values.
    """

    tests: pd.DataFrame
    summary: pd.DataFrame
    design: Design
    skip_reason: str | None


def fit_family(
    family: Family, permutation_count: int, seed: int, device: torch.device | str = "cpu"
) -> FamilyResult:
    """Test the target, or its interaction with the cohort's `interaction`, on each feature.

    Parameters
    ----------
    family : Family
    permutation_count, seed : int
        Number and seed of the permutations.
    device : torch.device or str

    Returns
    -------
    FamilyResult

    Raises
    ------
    DesignError
        If the design cannot be tested on any feature.
    """
    design = build_cohort_design(family.cohort, family.confounds, with_interaction=True)
    result = fit_glm(
        family.values, design, permutation_count, seed, edges=family.edges, device=device
    )
    if result.table["p"].isna().all():
        raise DesignError(
            "No feature varies after adjustment for the nuisance terms "
            f"({', '.join(design.nuisance_terms) or 'none'}), or these leave no degree of freedom "
            f"for {design.blocks.participants.max() + 1} participants."
        )
    table = result.table.rename(
        columns={"target_class": "class", "moderator_class": "interaction_class"}
    )
    table["against"] = design.classes[0] if design.classes else None
    columns = [name for name in TEST_COLUMNS if name != "p_nbs" or family.name == "edges"]
    tests = family.labels.iloc[table["feature"]].reset_index(drop=True).join(table[columns])
    tests.insert(0, "measure", family.measure)
    summary = pd.DataFrame(_iterate_summary_rows(family, table))
    return FamilyResult(tests, summary, design, result.skip_reason)


def summarize_families(results: Sequence[FamilyResult]) -> pd.DataFrame:
    """Tabulate whether each family has any effect.

    Parameters
    ----------
    results : sequence of FamilyResult

    Returns
    -------
    DataFrame
        A row for each `measure`, `family`, `test` (t or F) and `correction` (the column `p_fwe` or
        `p_nbs`). `p` is the smallest corrected p-value, and `p_study` that times the number of
        rows (Bonferroni). `detectable_effect` is the median effect size with 80% power at `p_fwe`
        <= 0.05, or without permutations at an uncorrected p <= 0.05.
    """
    table = pd.concat([result.summary for result in results], ignore_index=True)
    p_study = (table["p"] * table["p"].count()).clip(upper=1)
    table.insert(list(table).index("p") + 1, "p_study", p_study)
    return table


def _iterate_summary_rows(family: Family, table: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for test, rows in table.dropna(subset="p").groupby("test", sort=False):
        is_permuted = rows["p_fwe"].notna().any()
        detectable = rows["detectable_effect_fwe" if is_permuted else "detectable_effect"].dropna()
        for correction in ("p_fwe", "p_nbs") if family.edges and is_permuted else ("p_fwe",):
            significant_count = rows["feature"][rows[correction] <= ALPHA].nunique()
            yield {
                "measure": family.measure,
                "family": family.name,
                "test": test,
                "correction": correction,
                "feature_count": rows["feature"].nunique(),
                "significant_count": significant_count if is_permuted else None,
                "p": rows[correction].min(),
                "fdr_count": rows["feature"][rows["p_fdr"] <= ALPHA].nunique(),
                "detectable_effect": detectable.median() if correction == "p_fwe" else None,
                "participant_count": int(rows["participant_count"].max()),
            }
