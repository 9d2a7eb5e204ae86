"""Error rates of the cross-validation's tests and intervals, on simulated cohorts.

    python -m benchmarks.validation.evaluation [COHORTS]

With no association, a test at 0.05 should reject in at most 5% of cohorts. With one, a 95% interval
should cover the fold models' AUC or r on 4,000 new participants in at least 95%.
"""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.evaluation.chance import ChanceTest
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.folds import make_folds
from bids_app.evaluation.metrics import compute_auc, compute_correlation
from bids_app.evaluation.scores import Evaluation
from bids_app.models.scans import Scan

ALPHA = 0.05
PERMUTATIONS = 199
HOLDOUT_SIZE = 4000
EFFECT = 1.2  # distance between the classes' means, in standard deviations


def predict_ridge(x, y, holdout):
    weights = x.T @ np.linalg.solve(x @ x.T + x.shape[1] * np.eye(len(x)), y - y.mean())
    return holdout @ weights


def predict_nearest_neighbors(x, y, holdout):
    distances = (x**2).sum(1) - 2 * holdout @ x.T
    return y[np.argpartition(distances, 3)[:, :3]].mean(1) - y.mean()


@dataclass(frozen=True)
class Design:
    model: object = predict_ridge
    participant_count: int = 100
    feature_count: int = 200
    session_count: int = 1
    repeat_count: int = 1
    numeric: bool = False


DESIGNS = {
    "ridge, 100 participants": Design(),
    "ridge, 10 participants": Design(participant_count=10),
    "ridge, 30 participants": Design(participant_count=30),
    "ridge, 3 features": Design(feature_count=3),
    "ridge, 2 sessions": Design(participant_count=50, session_count=2),
    "ridge, 5 repeats": Design(participant_count=60, repeat_count=5),
    "ridge, numeric target": Design(numeric=True),
    "3 nearest neighbors": Design(model=predict_nearest_neighbors, feature_count=10),
}


class UncorrectedEvaluation(Evaluation):
    """The evaluation without variance correction, which treats the folds as independent."""

    variance_correction_factor = 1.0


def sample_data(rng, design, effect, participant_count, session_count):
    values = (
        rng.gamma(2, 0.35, participant_count)
        if design.numeric
        else np.arange(participant_count) % 2
    )
    y = np.repeat(values, session_count)
    participant_effects = np.repeat(
        rng.standard_normal((participant_count, design.feature_count)), session_count, 0
    )
    x = 0.8 * participant_effects + 0.6 * rng.standard_normal(participant_effects.shape)
    x[:, :3] += effect * (y[:, None] - 0.5) / np.sqrt(3)
    return x, y


def build_results(scores, design):
    if design.numeric:
        return {"prediction": scores}
    probability = 1 / (1 + np.exp(-np.stack([-scores, scores], -1)))
    return {"prediction": probability.argmax(-1), "probability": probability}


def build_cohort(y, design):
    ids = np.repeat(np.arange(design.participant_count), design.session_count).astype(str)
    classes = () if design.numeric else ("0", "1")
    table = pd.DataFrame({"participant_id": ids, "truth": y.astype(str) if classes else y})
    table["site"] = np.nan
    scans = [Scan(np.eye(2), person=participant_id) for participant_id in ids]
    return Cohort(scans, table, pd.DataFrame(), "", "target", classes)


def run_trial(design, effect, seed):
    """Return, for one cohort, whether each test rejects and whether the interval covers."""
    rng = np.random.default_rng(seed)
    x, y = sample_data(rng, design, effect, design.participant_count, design.session_count)
    holdout_x, holdout_y = sample_data(rng, design, effect, HOLDOUT_SIZE if effect else 2, 1)
    cohort = build_cohort(y, design)
    folds = make_folds(cohort, 5, design.repeat_count, seed)
    metric, compute_metric, result_key, chance = (
        ("r", compute_correlation, "prediction", 0)
        if design.numeric
        else ("auc", compute_auc, "probability", 0.5)
    )

    scores, holdout_scores = np.empty(folds.shape), []
    for repeat, test in Evaluation(cohort, folds).iterate_test_sets():
        train = np.setdiff1d(np.arange(len(y)), test)
        predicted = design.model(x[train], y[train], np.vstack([x[test], holdout_x]))
        scores[repeat, test], holdout = np.split(predicted, [len(test)])
        holdout_scores.append(
            compute_metric(
                holdout_y, build_results(holdout, design)[result_key], np.ones(len(holdout))
            )
        )
    true_score = np.mean(holdout_scores) if effect else chance

    results = build_results(scores, design)
    chance_test = ChanceTest.from_cohort(cohort, PERMUTATIONS, seed)
    scored, decisions = Evaluation(cohort, folds).score(results), {}
    for label, evaluation_class in {"": Evaluation, ", uncorrected": UncorrectedEvaluation}.items():
        evaluation = evaluation_class(cohort, folds)
        against_chance = evaluation.compare_with_chance(results, scored, chance_test)
        against_truth = evaluation.compare(metric, scored[metric], true_score)
        decisions[f"permutation test rejects{label}"] = against_chance["p"] <= ALPHA
        decisions[f"interval covers{label}"] = against_truth["p"] > ALPHA
    return decisions


def main():
    cohort_count = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    for effect in (0, EFFECT):
        rates = {
            name: pd.DataFrame(
                run_trial(design, effect, seed) for seed in range(cohort_count)
            ).mean()
            for name, design in DESIGNS.items()
        }
        print(f"\nEffect {effect}, fraction of {cohort_count} cohorts:")
        print(pd.DataFrame(rates).T.round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
