"""Selection of an analysis's steps, models and folds, before any training."""

import logging
from dataclasses import dataclass, replace

from bids_app.errors import UnusableDataError, UsageError
from bids_app.evaluation.cohort import Cohort, PredictionTask
from bids_app.evaluation.folds import DEFAULT_FOLD_COUNT, make_folds
from bids_app.evaluation.nuisance import has_site_groups
from bids_app.evaluation.repeats import build_initial_evaluation
from bids_app.evaluation.scores import Evaluation
from bids_app.models.registry import BEBOP_MODEL, MODELS, REFERENCES, has_sc_loss, select_models
from bids_app.resources import get_memory_limit_mb
from bids_app.settings import GroupSettings

DEFAULT_MODELS = ("dsbgm", BEBOP_MODEL)
NO_MODELS = "none"
BEBOP_BYTES_PER_EDGE = 2500  # measured for the default network

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experiment:
    """Models and their references, cross-validated on the same folds."""

    task: PredictionTask
    models: list[str]
    references: list[str]
    evaluation: Evaluation


@dataclass(frozen=True)
class AnalysisPlan:
    """The steps that will run, and the reason for each that is `skipped`."""

    tested_term: str | None
    maps: bool
    prediction: Experiment | None
    reconstruction: Experiment | None
    skipped: dict[str, str]

    def describe(self) -> list[str]:
        """Return a sentence for each step."""
        lines = [f"Graph measures{f', and tests of {self.tested_term}' * bool(self.tested_term)}."]
        lines += ["BEBOP maps of each run."] * self.maps
        for experiment in filter(None, [self.prediction, self.reconstruction]):
            target = experiment.evaluation.cohort.target or "SC"
            models = experiment.models + experiment.references
            lines.append(f"{experiment.task.capitalize()} of {target} by {', '.join(models)}.")
        return lines + [f"Skipped {name}: {reason}" for name, reason in self.skipped.items()]


def plan_analysis(cohort: Cohort, settings: GroupSettings) -> AnalysisPlan:
    """Select the steps that the data allow.

    The prediction of the target, or the only requested model, is never skipped: it raises instead.

    Parameters
    ----------
    cohort : Cohort
    settings : GroupSettings

    Returns
    -------
    AnalysisPlan
    """
    names = [name.lower() for name in settings.models or DEFAULT_MODELS]
    tested_term = " by ".join(filter(None, [cohort.target, cohort.interaction])) or None
    if NO_MODELS in names:
        if len(set(names)) > 1:
            raise UsageError(f"--models {' '.join(names)}: {NO_MODELS} must be the only value.")
        return AnalysisPlan(tested_term, False, None, None, {})
    if cohort.is_sc_only:
        skipped = {"models": "Every model requires FC, and no scan has it."}
        return AnalysisPlan(tested_term, False, None, None, skipped)
    has_sc, skipped = bool(cohort.has_sc.any()), {}
    models = select_models(names, cohort.task or "classification", settings.preset, has_sc)
    if BEBOP_MODEL in models and (
        skip_reason := get_bebop_skip_reason(cohort, settings.preset, settings.mem)
    ):
        if models == [BEBOP_MODEL]:
            raise UnusableDataError(f"{skip_reason} Or remove {BEBOP_MODEL} from --models.")
        skipped[BEBOP_MODEL] = skip_reason
        models.remove(BEBOP_MODEL)

    if "sc" in settings.modalities:
        _check_sc_modality(cohort, models, settings.preset)

    prediction = reconstruction = None
    if cohort.task is None:
        skipped["prediction"] = "No --target was given."
    elif models or set(names) & set(REFERENCES[cohort.task]):
        try:
            prediction = _plan_experiment(cohort, cohort.task, models, settings)
        except UnusableDataError as error:
            raise UnusableDataError(f"{error} --models none runs the statistics alone.") from error
    else:
        raise UsageError(
            f"--models {' '.join(names)} has no model for {cohort.task} on this cohort. Add dsbgm."
        )

    decoders = select_models(names, "reconstruction", settings.preset, has_sc)
    if not has_sc:
        skipped["reconstruction"] = "No usable scan has both FC and SC."
    elif decoders or "mean-sc" in names or (cohort.task is None and "tangent-ridge" in names):
        try:
            unlabeled = replace(cohort, target=None, classes=())
            reconstruction = _plan_experiment(unlabeled, "reconstruction", decoders, settings)
        except UnusableDataError as error:
            skipped["reconstruction"] = str(error)
    has_loss_weights = (
        prediction and has_sc and any(has_sc_loss(name, settings.preset) for name in models)
    )
    if settings.tune and not (
        has_loss_weights or (settings.preset == "paper" and BEBOP_MODEL in models)
    ):
        skipped["tuning"] = (
            "--tune searches the loss weights of DSBGM's network (--models dsbgm-network, or "
            "--preset paper), which needs a target and SC, and BEBOP under --preset paper."
        )
    return AnalysisPlan(tested_term, BEBOP_MODEL in models, prediction, reconstruction, skipped)


def get_bebop_skip_reason(cohort: Cohort, preset: str, memory_mb: int | None) -> str | None:
    """Return the reason why BEBOP cannot map `cohort`, or None if it can."""
    if not any(scan.runs for scan in cohort.scans):
        return (
            "No usable scan has regional time series with their RepetitionTime, which BEBOP needs. "
            "Add them, or include more scans with --min-minutes or --max-mean-fd."
        )
    required_mb = BEBOP_BYTES_PER_EDGE * len(cohort.regions) ** 2 / 2**20
    if preset == "default" and required_mb > (limit_mb := get_memory_limit_mb(memory_mb)):
        return (
            f"BEBOP needs {required_mb / 1024:.1f} GB of memory for {len(cohort.regions):,} "
            f"regions, but the limit is {limit_mb / 1024:.1f} GB. Raise --mem or the allocation, "
            "or use a coarser atlas."
        )
    return None


def _check_sc_modality(cohort: Cohort, models: list[str], preset: str) -> None:
    """Raise unless one of `models` can predict the target from measured SC."""
    accepts_sc = any(MODELS[name].accepts_sc for name in models)
    if cohort.task is None or preset != "default" or not accepts_sc:
        raise UsageError(
            "--modalities fc sc requires --target, the model dsbgm and the default preset."
        )
    if not cohort.has_sc.any():
        raise UnusableDataError(
            "--modalities fc sc was given, but no usable scan has SC. Add SC, or remove the option."
        )
    if missing_count := (~cohort.has_sc).sum():
        log.warning("%d scans have no SC, and are predicted from FC alone.", missing_count)


def _plan_experiment(
    cohort: Cohort, task: PredictionTask, models: list[str], settings: GroupSettings
) -> Experiment:
    fold_count = settings.folds or DEFAULT_FOLD_COUNT
    if has_site_groups(cohort):  # by default, or with fewer sites than folds, each site is a fold
        site_count = max(len(set(cohort.groups)), 2)
        fold_count = min(settings.folds or site_count, site_count)
    if cohort.target and settings.repeats is None:
        folds = build_initial_evaluation(cohort, fold_count, settings.random_seed).folds
    else:
        folds = make_folds(cohort, fold_count, settings.repeats or 1, settings.random_seed)
    test_targets = (cohort.y[repeat == fold] for repeat in folds for fold in range(fold_count))
    if cohort.classes and (count := sum(len(set(y)) < len(cohort.classes) for y in test_targets)):
        log.warning("%d folds test only some of the classes, and are scored on those.", count)
    return Experiment(task, models, list(REFERENCES[task]), Evaluation(cohort, folds))
