"""The experiments of an analysis: directed maps, the target from FC, and SC from FC."""

from dataclasses import replace
from typing import Any

import numpy as np

from bids_app.errors import UnusableDataError
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.covariates import encode_covariates
from bids_app.evaluation.edge_weights import tabulate_edge_weights
from bids_app.evaluation.nuisance import get_nuisance_table, has_site_groups
from bids_app.evaluation.predictions import RECONSTRUCTION_METRICS, tabulate_predictions
from bids_app.evaluation.repeats import extend_evaluation
from bids_app.evaluation.saliency import rank_regions
from bids_app.evaluation.scores import Evaluation, OutOfFold
from bids_app.execution.workers import WorkerPool
from bids_app.io.model_io import copy_model, read_model, write_model
from bids_app.io.training_manifest import SavedTask, TrainingManifest
from bids_app.models.estimator import ConnectomeEstimator
from bids_app.models.registry import BEBOP_MODEL, MODELS, build_model
from bids_app.models.scans import Scan
from bids_app.models.tangent import MAX_WHITENED_REGIONS
from bids_app.settings import GroupSettings
from bids_app.statistics.permutations import ALPHA
from bids_app.workflows.group.analysis_writer import AnalysisWriter
from bids_app.workflows.group.cross_validation import Fold, cross_validate
from bids_app.workflows.group.descriptives import write_balance
from bids_app.workflows.group.group_data import GroupData
from bids_app.workflows.group.harmonization import write_harmonized
from bids_app.workflows.group.inference import write_inference, write_scan_measures
from bids_app.workflows.group.plan import AnalysisPlan, Experiment

BEBOP_NETWORK = "bebop-network"
EDGE_WEIGHTS_DESCRIPTION = (
    "The model's linear weight on each FC edge feature, in units of the root mean square weight, "
    "and the fraction of folds with that sign. A weight can serve to cancel noise, so it is no "
    "test of a difference: see statistics/edges.tsv."
)
SALIENCY_DESCRIPTIONS = {
    "saliency": (
        "Each region's contribution to the held-out predictions, the fraction of folds that rank "
        "it in the top 10, and its permutation test against the target."
    ),
    "saliency_fc": "As saliency.tsv, for the contribution of FC alone.",
    "saliency_sc": "As saliency.tsv, for the contribution of measured SC alone.",
}


def run_experiments(data: GroupData, plan: AnalysisPlan, writer: AnalysisWriter) -> None:
    """Run each step of `plan`, and write the manifest that `--apply` requires."""
    cohort = data.cohort
    writer.skipped |= plan.skipped
    measures = write_scan_measures(data, writer)
    if cohort.has_fc.any():
        write_balance(cohort, writer)
    bebop_scans, directions = _run_mapping(cohort, plan, writer) if plan.maps else ([], None)
    if plan.tested_term:
        write_inference(cohort, measures, directions, writer)
    write_harmonized(cohort, writer)
    with WorkerPool() as pool:
        if plan.prediction:
            _run_prediction(plan.prediction, bebop_scans, writer, pool)
        if plan.reconstruction:
            _run_reconstruction(plan.reconstruction, writer, pool)
    if bebop_scans or writer.saved_tasks:
        is_text = cohort.covariates.dtypes == "object"
        training = TrainingManifest(
            has_maps=bool(bebop_scans),
            bold_methods=data.selection.methods["func"],
            covariate_types=is_text.map({True: "classes", False: "numbers"}).to_dict(),
            design_columns=list(encode_covariates(get_nuisance_table(cohort))),
            adjust=writer.settings.adjust,
            confounds=list(cohort.confounds),
            site_column=cohort.site_column,
            tasks=writer.saved_tasks,
        )
        writer.directory.write_training(training)


def _run_mapping(
    cohort: Cohort, plan: AnalysisPlan, writer: AnalysisWriter
) -> tuple[list[Scan], np.ndarray | None]:
    """Write BEBOP's maps; return the scans with their maps as `fc`, and their directions."""
    from bids_app.workflows.group.bebop import run_bebop

    try:
        result = run_bebop(cohort, writer.settings, writer.directory)
    except UnusableDataError as error:
        if plan.prediction:
            raise
        writer.skipped[BEBOP_MODEL] = str(error)
        return [], None
    write_model(writer.directory.get_model_path(BEBOP_NETWORK), result.model)
    writer.steps |= result.steps
    return result.scans, result.directions


def _run_prediction(
    experiment: Experiment, bebop_scans: list[Scan], writer: AnalysisWriter, pool: WorkerPool
) -> None:
    """Cross-validate the models of the target. Those that use maps read `bebop_scans`."""
    evaluation, settings, directory = experiment.evaluation, writer.settings, writer.directory
    cohort = evaluation.cohort
    names = experiment.models + experiment.references
    models = {name: _build_estimator(name, experiment, settings) for name in names}
    map_models = {name: models.pop(name) for name in names if MODELS[name].uses_maps}

    def run_folds(evaluation: Evaluation) -> tuple[dict[str, list[Fold]], dict[str, OutOfFold]]:
        folds = cross_validate(models, cohort.scans, evaluation, settings, writer.fold_cache, pool)
        folds |= cross_validate(
            map_models, bebop_scans, evaluation, settings, writer.fold_cache, pool
        )
        results = {name: [fold.read_results() for fold in folds[name]] for name in names}
        return folds, {name: evaluation.gather_folds(results[name]) for name in names}

    folds, results = run_folds(evaluation)
    writer.steps.setdefault("prediction", {})  # the methods text follows the order of the steps
    chance_test = writer.prepare_chance_test(cohort)
    if settings.repeats is None:
        headline_models = [*(experiment.models[:1] or experiment.references[-1:]), *map_models]
        headline_results = [results[name] for name in headline_models]
        seed = settings.random_seed
        evaluation = extend_evaluation(evaluation, headline_results, chance_test, seed)
        if evaluation is not experiment.evaluation:  # the finished folds are cached
            experiment = replace(experiment, evaluation=evaluation)
            folds, results = run_folds(evaluation)
    _save_folds(experiment, folds, writer)
    writer.steps["prediction"] = _describe_experiment(experiment, settings) | {
        "target": cohort.target,
        "task": cohort.task,
        "covariates": list(cohort.covariates),
    }

    table = tabulate_predictions(
        cohort.table, cohort.classes, evaluation.folds, results, evaluation.tabulate_scoring()
    )
    directory.write_table(
        "predictions", table, "Each scan's prediction by models not trained on its participant."
    )
    if saliency_model := next((name for name in names if "saliency" in results[name]), None):
        p = evaluation.compute_chance_p(results[saliency_model], chance_test)
        for name, description in SALIENCY_DESCRIPTIONS.items():
            if (saliency := results[saliency_model].get(name)) is not None:
                table = rank_regions(evaluation, saliency, chance_test, p < ALPHA)
                directory.write_table(name, table, description)
        writer.steps["saliency"] = {"model": saliency_model, "tested": chance_test is not None}
    _write_edge_weights(cohort, {name: folds[name] for name in models}, writer)
    writer.score_confounds(evaluation)
    writer.score_target(evaluation, results, experiment.references, chance_test)


def _write_edge_weights(
    cohort: Cohort, folds: dict[str, list[Fold]], writer: AnalysisWriter
) -> None:
    """Write the weights of the first model that is linear in FC edges, if there is one."""
    for name, model_folds in folds.items():
        if hasattr(MODELS[name].estimator, "get_edge_weights"):
            paths = [fold.model_path for fold in model_folds if fold.repeat == 0]
            weights = [read_model(path, "cpu").get_edge_weights() for path in paths]
            if all(fold_weights is not None for fold_weights in weights):
                table = tabulate_edge_weights(cohort, np.array(weights))
                table.insert(0, "model", name)
                writer.directory.write_table("edge_weights", table, EDGE_WEIGHTS_DESCRIPTION)
                writer.steps["edge_weights"] = {"model": name}
                return


def _run_reconstruction(experiment: Experiment, writer: AnalysisWriter, pool: WorkerPool) -> None:
    """Cross-validate the models of SC, trained without the target, and write one prediction."""
    evaluation, settings = experiment.evaluation, writer.settings
    names, scans = experiment.models + experiment.references[::-1], evaluation.cohort.scans
    models = {name: _build_estimator(name, experiment, settings) for name in names}
    folds = cross_validate(models, scans, evaluation, settings, writer.fold_cache, pool)
    _save_folds(experiment, folds, writer)
    writer.steps["reconstruction"] = _describe_experiment(experiment, settings)

    results = {
        name: evaluation.gather_folds(
            [fold.read_results(RECONSTRUCTION_METRICS) for fold in folds[name]]
        )
        for name in names
    }
    writer.score_reconstruction(evaluation, results, experiment.references)
    predicted = np.empty((len(scans), *scans[0].fc.shape), np.float32)
    for fold in folds[names[0]][: evaluation.fold_count]:
        predicted[fold.test_indices] = fold.read_results()["sc"]
    writer.write_predicted_sc(evaluation.cohort, predicted)


def _build_estimator(
    name: str, experiment: Experiment, settings: GroupSettings
) -> ConnectomeEstimator:
    return build_model(
        name,
        experiment.task,
        preset=settings.preset,
        tune=settings.tune,
        device=settings.device,
        random_state=settings.random_seed,
        target=experiment.evaluation.cohort.target,
        modalities=settings.modalities,
    )


def _save_folds(
    experiment: Experiment, folds: dict[str, list[Fold]], writer: AnalysisWriter
) -> None:
    """Save the first repeat's models and fold assignments, and all training logs."""
    task, evaluation = experiment.task, experiment.evaluation
    for name in folds:
        label = f"{name} (SC)" if task == "reconstruction" else name
        for fold in folds[name]:
            writer.logs.append(fold.read_logs(label))
            if fold.repeat == 0:
                copy_model(fold.model_path, writer.directory.get_model_path(name, task, fold.index))
    writer.model_names += experiment.models + experiment.references
    writer.saved_tasks[task] = SavedTask(
        models=experiment.models,
        references=experiment.references,
        n_folds=evaluation.fold_count,
        held_out_folds=dict(zip(evaluation.cohort.fc_hashes, evaluation.folds[0], strict=True)),
    )


def _describe_experiment(experiment: Experiment, settings: GroupSettings) -> dict[str, Any]:
    options = ("preset", "keep_together", "tune", "modalities")
    description = {
        "models": experiment.models,
        "references": experiment.references,
        "folds": experiment.evaluation.fold_count,
        "repeats": len(experiment.evaluation.folds),
        "confounds": list(experiment.evaluation.cohort.confounds),
        "holds_out_sites": has_site_groups(experiment.evaluation.cohort),
        "is_log_euclidean": len(experiment.evaluation.cohort.regions) > MAX_WHITENED_REGIONS,
    }
    return description | {name: getattr(settings, name) for name in options}
