"""The nuisance terms of a cohort, and the design that every test of its target uses."""

from dataclasses import replace

import pandas as pd

from bids_app.evaluation.cohort import Cohort
from bids_app.statistics.design import Design, build_design
from bids_app.statistics.permutations import is_constant_within

# The columns of `Cohort.table` that `--adjust auto` adjusts for.
CONFOUNDS = ("site", "mean_fd", "minutes", "missing_regions", "without_t1w")


def find_confounds(cohort: Cohort) -> tuple[str, ...]:
    """Return the `CONFOUNDS` that are known, vary between scans and are not the target."""
    table = cohort.table.reindex(columns=list(CONFOUNDS))
    source_columns = {"site": cohort.site_column or "site"}
    return tuple(
        name
        for name in CONFOUNDS
        if table[name].nunique(dropna=name != "site") > 1
        and source_columns.get(name, name).casefold() != str(cohort.target).casefold()
    )


def get_nuisance_table(cohort: Cohort) -> pd.DataFrame:
    """Return the covariates and the adjusted confounds, which models regress out of features."""
    return join_nuisance_terms(cohort.covariates, cohort.table[list(cohort.confounds)])


def join_nuisance_terms(covariates: pd.DataFrame, confounds: pd.DataFrame) -> pd.DataFrame:
    """Return one table of both, with the prefix `confound ` on the columns of `confounds`."""
    if "site" in confounds:
        confounds = confounds.astype({"site": object})
    confounds = confounds.add_prefix("confound ")
    return covariates.reindex(confounds.index).join(confounds)


def has_site_groups(cohort: Cohort) -> bool:
    """Return whether every site lies within one group, so that folds hold out whole sites."""
    known_mask = cohort.table["site"].notna().to_numpy()
    sites = pd.factorize(cohort.table["site"][known_mask])[0]
    return len(set(sites)) > 1 and is_constant_within(cohort.groups[known_mask], sites)


def remove_adjustment(cohort: Cohort) -> Cohort:
    """Return the cohort without nuisance terms, for scores and tests of raw association."""
    return replace(cohort, confounds=(), covariates=pd.DataFrame())


def build_cohort_design(
    cohort: Cohort, extra_confounds: pd.DataFrame | None = None, *, with_interaction: bool = False
) -> Design:
    """Build the design of the cohort's target.

    Parameters
    ----------
    cohort : Cohort
        A cohort with a target. Its `covariates` and `confounds` are the nuisance terms, and its
        participants, groups and adjusted sites are the exchangeability blocks.
    extra_confounds : DataFrame, optional
        Further automatic nuisance terms, with one row for each scan.
    with_interaction : bool
        Whether the tested term is the target's interaction with the cohort's `interaction`, if any.

    Raises
    ------
    DesignError
        If the target is nested in site or collinear with the nuisance terms.
    """
    confounds = cohort.table[[name for name in cohort.confounds if name != "site"]]
    if extra_confounds is not None:
        confounds = confounds.assign(**extra_confounds.set_axis(confounds.index))
    is_site_stratified = "site" in cohort.confounds and has_site_groups(cohort)
    interaction = None
    if with_interaction and cohort.interaction:
        interaction = cohort.table["interaction"]
        if cohort.interaction_classes:
            interaction = pd.Categorical(interaction, cohort.interaction_classes)
    return build_design(
        cohort.table["truth"],
        cohort.participant_indices,
        classes=cohort.classes,
        covariates=cohort.covariates,
        confounds=confounds,
        sites=cohort.table["site"] if "site" in cohort.confounds else None,
        families=cohort.individual_indices if is_site_stratified else cohort.groups,
        interaction=interaction,
    )
