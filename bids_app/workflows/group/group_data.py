"""Loading of one analysis's cohort, with the reason for each exclusion."""

import logging
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from bids_app.errors import UnusableDataError, UsageError
from bids_app.evaluation.cohort import ID_COLUMNS, Cohort, find_components
from bids_app.evaluation.missing_regions import find_incomplete_runs
from bids_app.evaluation.sessions import Connectome, combine_runs, find_low_quality_runs
from bids_app.io.connectomes.reading import read_connectomes
from bids_app.io.connectomes.selection import RunSelection, select_runs
from bids_app.io.connectomes.summaries import tabulate_quality
from bids_app.io.phenotypes import ColumnKind, PhenotypeColumn, Phenotypes, normalize_value
from bids_app.settings import GroupSettings
from bids_app.workflows.group.confounds import (
    SESSION_TARGETS,
    add_sites,
    adjust_cohort,
    find_session_column,
    remove_session_prefix,
    require_sessions,
)
from bids_app.workflows.group.plan import NO_MODELS
from bids_app.workflows.group.screening import (
    drop_unshared_regions,
    link_duplicates,
    tabulate_region_coverage,
)

EXCLUSION_COLUMNS = [*ID_COLUMNS, "name", "reason"]
# Without --contrast, a class with one of these names is the reference class.
CONTROL_LABEL = re.compile(r"controls?|con|ctr?l|hc|cn|nc|healthy|tdc?")
# Without --contrast, a session with such a label is the reference; else the lowest number is.
BASELINE_LABEL = re.compile(r"pre|base|before|bl$", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GroupData:
    """The inputs of one analysis.

    Attributes
    ----------
    quality : DataFrame
        The rows of `quality.tsv`, one for each run.
    full_cohort : Cohort
        All scans that passed quality control, on the full atlas.
    cohort : Cohort
        The scans and regions that are analyzed.
    excluded, region_coverage, duplicates : DataFrame
        The rows of the tables with these names.
    """

    selection: RunSelection
    phenotypes: Phenotypes
    quality: pd.DataFrame
    full_cohort: Cohort
    cohort: Cohort
    excluded: pd.DataFrame
    region_coverage: pd.DataFrame = field(default_factory=pd.DataFrame)
    duplicates: pd.DataFrame = field(default_factory=pd.DataFrame)

    def exclude_scans(self, reasons: pd.Series) -> "GroupData":
        """Return a copy without the scans whose value in `reasons` is not NaN."""
        excluded_mask = reasons.notna()
        rows = self.cohort.table.assign(reason=reasons).loc[excluded_mask, EXCLUSION_COLUMNS]
        excluded = pd.concat([self.excluded, rows], ignore_index=True)
        return replace(
            self, cohort=self.cohort.select(~excluded_mask.to_numpy()), excluded=excluded
        )

    def summarize_exclusions(self) -> str:
        """Return a sentence with the number of exclusions and the most frequent reason."""
        counts = self.excluded["reason"].value_counts()
        if counts.empty:
            return "Nothing is excluded."
        return (
            f"Excluded: {counts.sum()}. Most frequent reason ({counts.iloc[0]}): {counts.index[0]}"
        )

    def replace_cohort_fields(self, **changes: Any) -> "GroupData":
        """Return a copy with the `changes` applied to its cohort."""
        return replace(self, cohort=replace(self.cohort, **changes))


def load_training_data(settings: GroupSettings, atlas: str | None) -> GroupData:
    """Read the selected connectomes, with the requested target, covariates and groups.

    Parameters
    ----------
    settings : GroupSettings
    atlas : str or None
        The atlas's name in file names; None to infer it from the dataset.

    Returns
    -------
    GroupData
    """
    if not settings.target and (settings.contrast or settings.covariates or settings.interaction):
        raise UsageError(
            "--contrast, --covariates and --interaction require --target. Add it, or omit them."
        )
    data = load_group_data(settings, atlas)
    if not data.cohort.scans:
        log.warning("No scan with FC remains. %s", data.summarize_exclusions())
    if settings.target:
        data = add_target(data, settings.target, settings.contrast)
        if settings.interaction:
            data = add_interaction(data, settings.interaction)
        site_name = str(data.cohort.site_column).casefold()
        column_types: dict[str, ColumnKind | None] = {
            name: "classes" if name.casefold() == site_name else None
            for name in settings.covariates
        }
        data = _require_variation(add_covariates(data, column_types))
    region_coverage = tabulate_region_coverage(data.cohort)
    cohort = data.cohort
    if settings.target:  # without one, nothing can leak, and each scan's maps keep every region
        cohort = adjust_cohort(drop_unshared_regions(cohort, region_coverage), settings.adjust)
    cohort, duplicates = link_duplicates(cohort)
    data = replace(data, cohort=cohort, region_coverage=region_coverage, duplicates=duplicates)
    return add_groups(data, settings.keep_together) if settings.keep_together else data


def load_group_data(
    settings: GroupSettings, atlas: str | None, region_coverage: pd.DataFrame | None = None
) -> GroupData:
    """Read the selected connectomes and exclude the runs that fail quality control.

    With the `region_coverage` of a saved analysis, runs must have its atlas and shared regions.

    Parameters
    ----------
    settings : GroupSettings
    atlas : str or None
        The atlas's name in file names; None to infer it from the dataset.
    region_coverage : DataFrame, optional

    Returns
    -------
    GroupData
        Without a target or covariates.
    """
    selection = select_runs(settings, atlas)
    roots = [settings.bids_dir, *settings.derivatives, settings.output_dir]
    phenotypes = Phenotypes(list(dict.fromkeys(roots)), selection.participants)
    for name in (settings.target, settings.interaction, settings.keep_together, settings.site):
        if name and name.casefold() not in SESSION_TARGETS:
            phenotypes.require_column(name, pd.DataFrame(columns=ID_COLUMNS))  # fail early
    keep_signals = bool(settings.apply) or NO_MODELS not in map(str.lower, settings.models)
    runs, regions = read_connectomes(
        selection, region_coverage, settings.mem, keep_signals=keep_signals
    )
    runs = _add_phenotype_motion(runs, phenotypes)
    region_mask = None if region_coverage is None else region_coverage["shared"].to_numpy()
    reasons = selection.exclusion_reasons | find_incomplete_runs(runs, region_mask)
    complete_runs = [run for run in runs if (run.stage, run.name) not in reasons]
    reasons |= find_low_quality_runs(complete_runs, settings.max_mean_fd, settings.min_minutes)
    quality = tabulate_quality(selection, runs, reasons)

    scans, table = combine_runs(run for run in runs if (run.stage, run.name) not in reasons)
    cohort = add_sites(Cohort(scans, table, regions, selection.atlas), phenotypes, settings.site)

    expected_ids = {
        *selection.participants,
        *([] if settings.participant_label else phenotypes.participant_ids),
    }
    listed_ids = quality["participant_id"][(quality["stage"] != "anat") | ~quality["included"]]
    absent = pd.DataFrame({"participant_id": sorted(expected_ids - set(listed_ids))})
    absent["reason"] = "No connectome was found among the selected scans."
    excluded = pd.concat([quality[~quality["included"]], absent])[EXCLUSION_COLUMNS]
    data = GroupData(selection, phenotypes, quality, cohort, cohort, excluded)
    if settings.target and not settings.apply and "func" not in set(quality["stage"]):
        return data  # a study of SC alone has tests, but no model
    no_fc_mask = pd.Series(~cohort.has_fc)
    return data.exclude_scans(no_fc_mask.map({True: "It has SC, but no usable FC in its session."}))


def add_target(data: GroupData, name: str, contrast: tuple[str, str] | None) -> GroupData:
    """Add the target, and exclude the scans that lack it."""
    if session_column := find_session_column(name, data.cohort.table, data.phenotypes):
        require_sessions(session_column)
        if contrast:
            contrast = remove_session_prefix(contrast[0]), remove_session_prefix(contrast[1])
    column = session_column or data.phenotypes.require_column(name, data.cohort.table)
    is_site = column.name == data.cohort.site_column
    values = column.parse_values("classes" if contrast or session_column or is_site else None)
    reasons = _explain_missing_values(data, column, values)
    classes: tuple[str, ...] = ()
    if contrast:
        classes = tuple(_find_class(column, values, label) for label in reversed(contrast))
        outside_mask = values.notna() & ~values.isin(classes)
        reasons[outside_mask] = (
            f"Its {column.name} is not in --contrast: " + values[outside_mask] + "."
        )
    elif session_column:
        classes = tuple(sorted(set(values.dropna()), key=_rank_session))
    else:
        classes = _sort_classes(values)

    table = data.cohort.table.assign(truth=values)
    return data.replace_cohort_fields(
        table=table, target=column.name, classes=classes
    ).exclude_scans(reasons)


def add_interaction(data: GroupData, name: str) -> GroupData:
    """Add the phenotype on which the change may depend, and exclude the scans that lack it."""
    column = data.phenotypes.require_column(name, data.cohort.table)
    if column.name == data.cohort.target:
        raise UsageError(f"{name} is the target, so it cannot be the --interaction too.")
    values = column.parse_values()
    reasons = _explain_missing_values(data, column, values)
    return data.replace_cohort_fields(
        table=data.cohort.table.assign(interaction=values),
        interaction=column.name,
        interaction_classes=_sort_classes(values),
    ).exclude_scans(reasons)


def add_covariates(data: GroupData, column_types: dict[str, ColumnKind | None]) -> GroupData:
    """Add the covariates, and exclude scans that lack one. A measured `mean_fd` is preferred."""
    for name, column_type in column_types.items():
        table = data.cohort.table
        if name == "mean_fd" and table[name].notna().any():
            values = table[name]
            reasons = values.isna().map({True: "Its mean_fd is not known."})
        else:
            column = data.phenotypes.require_column(name, table)
            name = name if column_type else column.name
            if column_type is None and column.has_integer_codes():
                log.warning("The covariate %s is read as classes, since it has few codes.", name)
                column_type = "classes"  # indicators also fit a linear effect
            values = column.parse_values(column_type)
            reasons = _explain_missing_values(data, column, values)
        if name == data.cohort.target:
            raise UsageError(f"{name} is the target, so it cannot be in --covariates too.")
        if name == data.cohort.interaction:
            raise UsageError(f"{name} is the --interaction, so it cannot be in --covariates too.")
        covariates = data.cohort.covariates.reindex(table.index).assign(**{name: values})
        data = data.replace_cohort_fields(covariates=covariates).exclude_scans(reasons)
    return data


def add_groups(data: GroupData, name: str) -> GroupData:
    """Group scans by the phenotype `name`. A participant with two values merges both groups."""
    cohort = data.cohort
    column = data.phenotypes.require_column(name, cohort.table)
    participants = cohort.participant_indices
    labels = pd.factorize(column.parse_values("classes"))[0]
    if unlabeled_count := len(set(participants) - set(participants[labels >= 0])):
        log.warning(
            "%d participants have no %s, so each is a separate group.", unlabeled_count, column.name
        )
    individuals, is_labeled = cohort.individual_indices, labels >= 0
    groups = find_components(individuals, individuals[is_labeled], len(labels) + labels[is_labeled])
    return replace(data, cohort=cohort.assign_groups(groups))


def _sort_classes(values: pd.Series) -> tuple[str, ...]:
    """Return the labels, the reference class first; none if `values` are numbers."""
    labels = set(values.dropna()) if values.dtype == object else set()
    return tuple(sorted(labels, key=_rank_class))


def _rank_class(label: str) -> tuple[bool, str]:
    return not CONTROL_LABEL.fullmatch(normalize_value(label)), label


def _rank_session(label: str) -> tuple[bool, str]:
    padded_label = re.sub(r"\d+", lambda number: number[0].zfill(20), label)
    return not BASELINE_LABEL.match(label), padded_label


def _require_variation(data: GroupData) -> GroupData:
    counts = data.cohort.table["truth"].value_counts()
    if len(counts) < max(2, len(data.cohort.classes)):
        count_list = ", ".join(f"{value}: {count}" for value, count in counts[:20].items())
        raise UnusableDataError(
            f"{data.cohort.target} requires at least two values, and scans in each class, but the "
            f"usable scans have {count_list or 'none'}. Check the selection, and the IDs in "
            f"participants.tsv. {data.summarize_exclusions()}"
        )
    return data


def _add_phenotype_motion(runs: list[Connectome], phenotypes: Phenotypes) -> list[Connectome]:
    """Use the phenotype `mean_fd` for the BOLD runs whose derivatives have no motion estimate."""
    indices = [
        index for index, run in enumerate(runs) if run.stage == "func" and np.isnan(run.mean_fd)
    ]
    ids = [(runs[index].participant, runs[index].session) for index in indices]
    column = phenotypes.find_column("mean_fd", pd.DataFrame(ids, indices, ID_COLUMNS))
    mean_fds = column.parse_values("numbers").dropna() if column else {}
    return [
        replace(run, metrics=run.metrics | {"mean_fd": mean_fds[index]})
        if index in mean_fds
        else run
        for index, run in enumerate(runs)
    ]


def _explain_missing_values(
    data: GroupData, column: PhenotypeColumn, values: pd.Series
) -> pd.Series:
    reasons = pd.Series(f"Its {column.name} is missing.", values.index, object)
    has_row = data.cohort.table["participant_id"].isin(data.phenotypes.participant_ids)
    reasons[~has_row] = f"It has no row with {column.name} in {column.path.name}."
    reasons.update(column.missing_reasons)
    invalid_text = column.text[values.isna()].dropna()
    reasons[invalid_text.index] = (
        f"Its {column.name} is not a single measured number: " + invalid_text + "."
    )
    if len(invalid_text):
        log.warning(
            "%d scans are excluded for a %s such as %s.",
            len(invalid_text),
            column.name,
            invalid_text.iloc[0],
        )
    return reasons.where(values.isna())


def _find_class(column: PhenotypeColumn, values: pd.Series, requested_label: str) -> str:
    counts = values.value_counts()
    for name in counts.index:
        if normalize_value(name) == normalize_value(requested_label.strip()):
            return name
    count_list = ", ".join(f"{name}: {count}" for name, count in counts[:20].items())
    raise UsageError(
        f"--contrast names {requested_label}, but the scans' {column.name} has {count_list}."
    )
