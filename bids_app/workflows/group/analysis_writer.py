"""Collection of an analysis's results, and writing of the files that several steps add to."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bids_app.evaluation.chance import ChanceTest
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.comparisons import correct_comparisons
from bids_app.evaluation.confounds import (
    build_confound_evaluation,
    cross_validate_confound,
    get_confound_features,
)
from bids_app.evaluation.deconfounding import build_spline_design
from bids_app.evaluation.scores import Evaluation, FoldScores, OutOfFold
from bids_app.evaluation.site_scores import tabulate_site_scores
from bids_app.io.analyses import AnalysisDirectory
from bids_app.io.model_io import FoldCache
from bids_app.io.training_manifest import SavedTask
from bids_app.models.registry import REFERENCES
from bids_app.settings import GroupSettings
from bids_app.statistics.permutations import DesignError

COMPARED_METRICS = {
    "classification": ("auc",),
    "regression": ("mae",),
    "reconstruction": ("r", "demeaned_r", "avgrank", "top1"),
}
LOG_TABLES = {
    "history_": ("curves", "Each epoch's losses, on the training participants."),
    "search_": (
        "tuning",
        "Each pair of loss weights tried, and its loss on the training participants.",
    ),
}
CHANCE_RANK = 0.5
SCORES_DESCRIPTION = (
    "Mean and standard deviation over folds, with a 95% interval. Participants have equal weight."
)
TARGET_SCORES_DESCRIPTION = (
    f"{SCORES_DESCRIPTION} Scores are adjusted for the nuisance terms, except the *-only models'."
)
SITE_SCORES_DESCRIPTION = (
    "Scores of the held-out predictions within each site, with a 95% interval for these fitted "
    "models. Sites with one class have no adjusted score."
)
COMPARISONS_DESCRIPTION = (
    "The model's score minus the reference's, with a 95% interval. p is uncorrected, and p_fwe is "
    "Holm's correction over the models."
)
PREDICTED_SC_DESCRIPTION = (
    "SC predicted from FC by a model not trained on this participant, in the input's units."
)


@dataclass
class AnalysisWriter:
    """The results of an analysis, as its steps write them to `directory`.

    Attributes
    ----------
    steps : dict
        The parameters of each step, in the order of the methods text.
    skipped : dict
        The reason for each skipped step.
    model_names, confounds : list of str
        The scored models and references; the scored confound models.
    saved_tasks : dict of SavedTask
        The saved models, by task.
    """

    directory: AnalysisDirectory
    settings: GroupSettings
    fold_cache: FoldCache
    steps: dict[str, Any] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    model_names: list[str] = field(default_factory=list)
    confounds: list[str] = field(default_factory=list)
    confound_scores: list[pd.DataFrame] = field(default_factory=list)
    saved_tasks: dict[str, SavedTask] = field(default_factory=dict)
    matrices: dict[str, np.ndarray] = field(default_factory=dict)
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    logs: list[dict[str, pd.DataFrame]] = field(default_factory=list)

    def prepare_chance_test(self, cohort: Cohort) -> ChanceTest | None:
        """Record what the scores are adjusted for; return the test against chance, if any."""
        self.steps["score_adjustment"] = {
            "confounds": list(cohort.confounds),
            "covariates": list(cohort.covariates),
            "site_column": cohort.site_column,
        }
        try:
            if cohort.confounds or len(cohort.covariates.columns):
                build_spline_design(cohort)
        except DesignError as error:
            self.skipped["scores"] = f"{error} --adjust none ignores the confounds."
            return None
        if not (permutation_count := self.settings.permutations):
            return None
        try:
            test = ChanceTest.from_cohort(cohort, permutation_count, self.settings.random_seed)
        except DesignError as error:
            self.skipped["permutation test"] = str(error)
            return None
        self.steps["permutation_test"] = {
            "permutations": permutation_count,
            "within_participants": test.design.within_participants,
            "within_sites": "site" in cohort.confounds,
        }
        return test

    def score_confounds(self, evaluation: Evaluation) -> None:
        """Score a model of each confound alone, and test its association with the target."""
        if not (feature_tables := get_confound_features(evaluation.cohort)):
            return
        settings = self.settings
        evaluation, test = build_confound_evaluation(evaluation, settings.random_seed), None
        with suppress(DesignError):  # without valid permutations, p is NaN
            test = ChanceTest.from_cohort(
                evaluation.cohort, settings.permutations, settings.random_seed
            )
        for name, table in feature_tables.items():
            result = cross_validate_confound(evaluation, table.to_numpy())
            scores = evaluation.score(result)
            self.confound_scores.append(evaluation.tabulate({name: scores}))
            columns = table.fillna(table.mean()).to_numpy()
            comparison = evaluation.compare_with_chance(result, scores, None)
            comparison["p"] = test.compute_association_p(columns) if test else np.nan
            if settings.permutations:
                self._add_comparison(str(evaluation.cohort.task), name, "chance", comparison)
        self.confounds += feature_tables
        self.steps["confound_models"] = {"confounds": list(feature_tables)}

    def score_target(
        self,
        evaluation: Evaluation,
        results: dict[str, OutOfFold],
        references: Sequence[str],
        chance_test: ChanceTest | None,
    ) -> None:
        """Write the models' scores and calibration, and test each against chance and references."""
        cohort = evaluation.cohort
        scores = {model: evaluation.score(result) for model, result in results.items()}
        table = pd.concat([evaluation.tabulate(scores), *self.confound_scores], ignore_index=True)
        self.directory.write_table("scores", table, TARGET_SCORES_DESCRIPTION)
        if cohort.table["site"].nunique() > 1:
            table = tabulate_site_scores(evaluation, results)
            self.directory.write_table("site_scores", table, SITE_SCORES_DESCRIPTION)
        if cohort.classes:
            tables = {
                model: evaluation.compute_calibration(result) for model, result in results.items()
            }
            calibration = pd.concat(tables, names=["model"]).reset_index("model")
            description = (
                "The observed frequency of each class in each bin of predicted probability."
            )
            self.directory.write_table("calibration", calibration, description)
        if self.settings.permutations:
            for model, result in results.items():
                comparison = evaluation.compare_with_chance(result, scores[model], chance_test)
                self._add_comparison(str(cohort.task), model, "chance", comparison)
        self._compare_with_references(evaluation, scores, references)

    def score_reconstruction(
        self, evaluation: Evaluation, results: dict[str, OutOfFold], references: Sequence[str]
    ) -> None:
        """Write the scores of predicted SC, and test each model against chance and references."""
        scores = {model: evaluation.score(result) for model, result in results.items()}
        description = (
            f"{SCORES_DESCRIPTION} SC is on a log scale, from 0 to 1 over the training set."
        )
        self.directory.write_table("reconstruction", evaluation.tabulate(scores), description)
        for model in scores:
            comparison = evaluation.compare("avgrank", scores[model]["avgrank"], CHANCE_RANK)
            self._add_comparison("reconstruction", model, "chance", comparison)
        self._compare_with_references(evaluation, scores, references)

    def write_predicted_sc(self, cohort: Cohort, predicted: np.ndarray) -> None:
        """Write each scan's predicted SC, from (scans, regions, regions)."""
        region_names = cohort.region_names
        for name, matrix in zip(cohort.table["name"], predicted, strict=True):
            self.directory.write_map(
                name, cohort.atlas, "predictedsc", matrix, region_names, PREDICTED_SC_DESCRIPTION
            )
        weights = cohort.weights.astype(predicted.dtype)
        self.matrices["mean_predicted_sc"] = np.tensordot(weights / weights.sum(), predicted, 1)

    def write_shared(self) -> None:
        """Write the files to which several steps contribute."""
        if self.matrices:
            self.directory.write_arrays("matrices", self.matrices)
        if self.comparisons:
            table = correct_comparisons(pd.DataFrame(self.comparisons), self.confounds)
            self.directory.write_table("comparisons", table, COMPARISONS_DESCRIPTION)
        for attribute, (name, description) in LOG_TABLES.items():
            if tables := [logs[attribute] for logs in self.logs if len(logs[attribute])]:
                self.directory.write_table(name, pd.concat(tables), description)

    def build_summary(self) -> dict[str, Any]:
        """Return the fields of `analysis.json` that list the models, steps and files."""
        scored = dict.fromkeys(self.model_names)
        references = dict.fromkeys(
            name for names in REFERENCES.values() for name in names if name in scored
        )
        return {
            "models": [name for name in scored if name not in (*references, *self.confounds)],
            "references": list(references),
            "confounds": self.confounds,
            "steps": self.steps,
            "skipped": self.skipped,
            "files": self.directory.list_contents(),
        }

    def _compare_with_references(
        self, evaluation: Evaluation, scores: dict[str, FoldScores], references: Sequence[str]
    ) -> None:
        """Compare each model with each reference, and each reference with the simpler ones."""
        task = evaluation.cohort.task or "reconstruction"
        for model in scores:
            model_references = (
                references[: references.index(model)] if model in references else references
            )
            for reference in model_references:
                for metric in COMPARED_METRICS[task]:
                    comparison = evaluation.compare(
                        metric, scores[model][metric], scores[reference][metric]
                    )
                    self._add_comparison(task, model, reference, comparison)
        self.steps["intervals"] = {"corrected": True}

    def _add_comparison(
        self, task: str, model: str, against: str, comparison: dict[str, Any]
    ) -> None:
        self.comparisons.append({"task": task, "model": model, "against": against} | comparison)
