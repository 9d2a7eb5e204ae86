"""Application of a saved analysis to new scans (`--apply`). Nothing is trained."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bids_app.errors import UnusableDataError
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.nuisance import find_confounds, get_nuisance_table, remove_adjustment
from bids_app.evaluation.predictions import tabulate_predictions
from bids_app.evaluation.scores import Evaluation, OutOfFold
from bids_app.io.analyses import AnalysisDirectory
from bids_app.io.migrations import migrate_training_methods
from bids_app.io.model_io import read_model
from bids_app.io.phenotypes import normalize_value
from bids_app.io.saved_models import (
    attach_training_covariates,
    get_held_out_folds,
    match_training_scans,
    read_fold_ensemble,
    read_region_coverage,
)
from bids_app.io.training_manifest import TrainingManifest
from bids_app.models.registry import BEBOP_MODEL, MODELS
from bids_app.models.scans import Scan
from bids_app.settings import GroupSettings
from bids_app.workflows.group.analysis_writer import AnalysisWriter
from bids_app.workflows.group.confounds import add_sites, find_session_column
from bids_app.workflows.group.experiments import BEBOP_NETWORK
from bids_app.workflows.group.group_data import (
    GroupData,
    add_covariates,
    add_groups,
    load_group_data,
)
from bids_app.workflows.group.plan import get_bebop_skip_reason
from bids_app.workflows.group.screening import link_duplicates, tabulate_training_matches

MIN_SCORED_PARTICIPANTS = 5  # with fewer, each jackknife r is near 1 and the interval has no width
TRAINING_OPTIONS = ("contrast", "covariates", "interaction", "models", "tune")

log = logging.getLogger(__name__)


def load_application_data(
    source: AnalysisDirectory, atlas: str | None, settings: GroupSettings
) -> GroupData:
    """Read new scans with the regions and covariates of a saved analysis.

    Parameters
    ----------
    source : AnalysisDirectory
        The saved analysis.
    atlas : str or None
        The value of `--atlas`, which must be the atlas of `source`.
    settings : GroupSettings

    Returns
    -------
    GroupData
        Its cohort has no `target`; the column `truth` holds the target where it is known.
    """
    summary, training = source.read_summary(), source.read_training()
    if atlas and atlas.lower() != summary["atlas"].lower():
        raise UnusableDataError(
            f"{source.path} was trained on the atlas {summary['atlas']}, and cannot be applied to "
            f"{atlas}. Omit --atlas, or train on that atlas."
        )
    if ignored_options := [f"--{name}" for name in TRAINING_OPTIONS if getattr(settings, name)]:
        log.warning("--apply uses the saved analysis, and ignores %s.", ", ".join(ignored_options))
    region_coverage = read_region_coverage(source)
    sc_measure = summary["settings"].get("sc_measure", "auto")
    if settings.sc_measure not in ("auto", sc_measure):
        log.warning("--apply uses the saved --sc-measure, %s.", sc_measure)
    data = load_group_data(
        replace(settings, sc_measure=sc_measure), summary["atlas"], region_coverage
    )
    data = add_covariates(data, training.covariate_types)
    if not data.cohort.scans:
        raise UnusableDataError(f"No scan can be predicted. {data.summarize_exclusions()}")
    cohort = data.cohort.select_regions(region_coverage["included"].to_numpy())
    cohort, duplicates = link_duplicates(cohort)
    duplicates = pd.concat([duplicates, tabulate_training_matches(cohort, source)])
    data = replace(data, cohort=cohort, region_coverage=region_coverage, duplicates=duplicates)
    training_methods = migrate_training_methods(training.bold_methods, summary["software"])
    if (methods := data.selection.methods["func"]) != training_methods:
        log.warning(
            "These scans were not processed like the training scans (%s), so predictions may be "
            "biased.",
            ", ".join(name for name in methods if methods[name] != training_methods.get(name)),
        )
    data = replace(data, cohort=_add_nuisance_terms(data, training, settings))
    data = add_groups(data, settings.keep_together) if settings.keep_together else data
    y_true = _read_target(data, settings.target, summary) if summary["target"] else np.nan
    return data.replace_cohort_fields(table=data.cohort.table.assign(truth=y_true))


def apply_analysis(source: AnalysisDirectory, cohort: Cohort, writer: AnalysisWriter) -> None:
    """Write BEBOP maps, and predictions of the target and of SC, with the models of `source`.

    Parameters
    ----------
    source : AnalysisDirectory
        The saved analysis.
    cohort : Cohort
        The new scans, from `load_application_data`.
    writer : AnalysisWriter
        The output analysis.
    """
    summary, training = source.read_summary(), source.read_training()
    settings, task = writer.settings, summary["task"]
    map_scans = _apply_bebop(source, cohort, writer) if training.has_maps else []
    fc_hashes = match_training_scans(cohort.scans, source)["fc_hash"]

    if saved := training.tasks.get(task):
        held_out_folds = get_held_out_folds(fc_hashes, cohort.individual_indices, training, task)
        results = {}
        for name in saved.models + saved.references:
            if scans := map_scans if MODELS[name].uses_maps else cohort.scans:
                ensemble = read_fold_ensemble(source, name, task, settings.local_device)
                result = ensemble.predict_target(scans, held_out_folds)
                results[name] = {key: values[None] for key, values in result.items()}  # 1 repeat
        labeled = replace(cohort, target=summary["target"], classes=tuple(summary["classes"]))
        if training.adjust is None:  # saved by 0.2.1 or earlier, whose scores were not adjusted
            labeled = remove_adjustment(labeled)
        elif training.adjust == settings.adjust == "auto":
            labeled = replace(labeled, confounds=find_confounds(labeled))
        _warn_about_reused_ids(cohort.table["participant_id"][np.isnan(held_out_folds)], source)
        _write_predictions(labeled, results, saved.references, held_out_folds, writer)
        writer.model_names += results
    if saved := training.tasks.get(task := "reconstruction"):
        name = (saved.models or saved.references[::-1])[0]
        held_out_folds = get_held_out_folds(fc_hashes, cohort.individual_indices, training, task)
        ensemble = read_fold_ensemble(source, name, task, settings.local_device)
        writer.write_predicted_sc(cohort, ensemble.predict_sc(cohort.scans, held_out_folds))
        writer.model_names.append(name)
    writer.steps["application"] = {
        "analysis": source.path.name,
        "models": list(dict.fromkeys(writer.model_names)),
        "folds": max((saved.n_folds for saved in training.tasks.values()), default=0),
    }


def _apply_bebop(source: AnalysisDirectory, cohort: Cohort, writer: AnalysisWriter) -> list[Scan]:
    """Write the saved network's maps; return the scans with their maps as FC, or none."""
    from bids_app.workflows.group.bebop import run_bebop

    settings, preset = writer.settings, source.read_summary()["settings"]["preset"]
    if skip_reason := get_bebop_skip_reason(cohort, preset, settings.mem):
        writer.skipped[BEBOP_MODEL] = skip_reason
        return []
    network = read_model(source.get_model_path(BEBOP_NETWORK), settings.local_device)
    result = run_bebop(cohort, settings, writer.directory, network)
    writer.steps |= result.steps
    return result.scans


def _add_nuisance_terms(
    data: GroupData, training: TrainingManifest, settings: GroupSettings
) -> Cohort:
    """Return the cohort with the nuisance terms of the training, as far as they are known."""
    cohort, site_column = data.cohort, None if settings.site else training.site_column
    if site_column and data.phenotypes.find_column(
        site_column, cohort.table, include_phenotype_directory=True
    ):
        cohort = add_sites(cohort, data.phenotypes, site_column)
    terms = get_nuisance_table(replace(cohort, confounds=tuple(training.confounds)))
    return replace(cohort, scans=attach_training_covariates(cohort.scans, terms, training))


def _read_target(data: GroupData, name: str | None, summary: dict[str, Any]) -> pd.Series | float:
    """Return the target in the spelling of the training classes; NaN where it is unknown."""
    name = name or summary["target"]
    column = find_session_column(
        name, data.cohort.table, data.phenotypes
    ) or data.phenotypes.find_column(name, data.cohort.table, include_phenotype_directory=True)
    if not column:
        return np.nan
    if not summary["classes"]:
        return column.parse_values("numbers")
    spellings = {normalize_value(label): label for label in summary["classes"]}
    return column.parse_values("classes").map(
        lambda label: spellings.get(normalize_value(label), label), na_action="ignore"
    )


def _warn_about_reused_ids(new_ids: pd.Series, source: AnalysisDirectory) -> None:
    """Warn about unmatched scans with a training ID, which may or may not be one participant."""
    training_scans = source.read_table("scans")
    training_ids = () if training_scans is None else training_scans["participant_id"]
    if reused_ids := sorted(set(new_ids) & set(training_ids)):
        log.warning(
            "%d IDs, such as %s, were in the training set with other scans, and are treated as new "
            "participants. If they are the same participants, the scores are inflated: remove "
            "them with --exclude.",
            len(reused_ids),
            reused_ids[0],
        )


def _write_predictions(
    cohort: Cohort,
    results: dict[str, OutOfFold],
    references: list[str],
    held_out_folds: np.ndarray,
    writer: AnalysisWriter,
) -> None:
    """Write all predictions, and score the new participants whose target is known."""
    y_true = cohort.table["truth"]
    labeled_mask = y_true.isin(cohort.classes) if cohort.classes else y_true.notna()
    mask = labeled_mask.to_numpy() & np.isnan(held_out_folds)
    if y_true[mask].nunique() < 2 or len(set(cohort.groups[mask])) < MIN_SCORED_PARTICIPANTS:
        writer.skipped["scores"] = (
            f"Scores require {MIN_SCORED_PARTICIPANTS} new participants with a known "
            f"{cohort.target}, and 2 distinct values."
        )
        scoring_columns = pd.DataFrame()
    else:
        evaluation = Evaluation(cohort.select(mask), np.zeros((1, mask.sum()), int))
        scoring_columns = evaluation.tabulate_scoring().set_axis(np.flatnonzero(mask))
        scored_results = {
            name: {key: values[:, mask] for key, values in result.items()}
            for name, result in results.items()
        }
        chance_test = writer.prepare_chance_test(evaluation.cohort)
        writer.score_target(evaluation, scored_results, references, chance_test)
    table = tabulate_predictions(
        cohort.table, cohort.classes, held_out_folds[None], results, scoring_columns
    )
    writer.directory.write_table(
        "predictions", table, "Each scan's prediction by the saved models."
    )
