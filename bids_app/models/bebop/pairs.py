"""Training and tuning of the paper's network on labeled signal pairs, split by participant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.tree import DecisionTreeClassifier
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from bids_app.models.bebop.labels import label_pairs
from bids_app.models.bebop.signals import MIN_SAMPLES, preprocess_run
from bids_app.models.bebop.similarity import WINDOW_SAMPLES, SimilarityNetwork
from bids_app.models.scans import Scan, assign_inner_folds
from bids_app.models.training import History, Schedule, seed_torch, train_network
from bids_app.models.validation import InvalidInputError
from bids_app.progress import iterate_with_progress

SIMILAR_PAIR_COUNT = 1000  # the paper's, divided equally among the runs
BATCH_SIZE = 32  # the default of Keras, whose layer names the paper uses
PATIENCE = 10
PAPER_HYPERPARAMETERS = {
    "learning_rate": 1e-5,
    "width": 64,
    "kernel": 3,
    "heads": 24,
    "key_size": 80,
}
SEARCHED_SIZES = {"width": (32, 64), "kernel": (3, 5), "heads": (4, 12, 24), "key_size": (16, 80)}


class Pairs(NamedTuple):
    """Signal pairs with their label and Pearson's r.

    `signals` is (n_pairs, 2, n_samples), and `observed_mask` is (n_pairs, n_samples).
    """

    signals: Tensor
    observed_mask: Tensor
    similar: Tensor
    correlation: Tensor

    def select(self, rows: Tensor) -> "Pairs":
        """Return the pairs at the indices `rows`."""
        return Pairs(*(array[rows] for array in self))

    def iterate_batches(self, shuffle: bool = False) -> Iterator["Pairs"]:
        """Yield shuffled training batches, or larger unshuffled batches for inference."""
        order = (torch.randperm if shuffle else torch.arange)(len(self.similar))
        size = BATCH_SIZE if shuffle else 4 * BATCH_SIZE
        return map(self.select, order.to(self.similar.device).split(size))


@dataclass(frozen=True)
class PairSplit:
    """Pairs from three disjoint sets of participants."""

    training: Pairs
    validation: Pairs
    test: Pairs


def split_pairs(scans: Sequence[Scan], seed: int, device: str | torch.device) -> PairSplit:
    """Label pairs in one window of each run, and split them 3:1:1 by participant."""
    rng = np.random.default_rng(seed)
    ungrouped = [replace(scan, group=None) for scan in scans]
    folds = assign_inner_folds(ungrouped, np.zeros(len(scans)), 5, seed)
    runs = [
        (preprocess_run(run), fold)
        for scan, fold in zip(scans, folds, strict=True)
        for run in scan.runs
    ]
    runs = [(run, fold) for run, fold in runs if run.is_mappable and len(run.values) > 2]
    length = min([WINDOW_SAMPLES, *(len(run.observed_mask) for run, _ in runs)])

    rows: dict[int, list] = {0: [], 1: [], 2: []}
    for run, fold in runs:
        start = np.convolve(run.observed_mask, np.ones(length), "valid").argmax()
        values, observed_mask = (
            array[..., start : start + length] for array in (run.values, run.observed_mask)
        )
        if observed_mask.sum() >= MIN_SAMPLES:
            n_pairs = max(1, SIMILAR_PAIR_COUNT // len(runs))
            for pair, similar in zip(
                *label_pairs(values[:, observed_mask], n_pairs, rng), strict=True
            ):
                correlation = np.corrcoef(values[pair][:, observed_mask])[0, 1]
                rows[min(fold, 2)].append((values[pair], observed_mask, similar, correlation))
    if not all(rows.values()):
        raise InvalidInputError(
            "BEBOP with preset='paper' needs at least 3 participants with 3 or more valid regions, "
            "for its training, validation and test sets. Add participants, or use preset='default'."
        )
    test, validation, training = (_stack_examples(examples, device) for examples in rows.values())
    return PairSplit(training, validation, test)


def _stack_examples(examples: list[tuple], device: str | torch.device) -> Pairs:
    columns = zip(*examples, strict=True)
    return Pairs(*(torch.tensor(np.array(column, np.float32), device=device) for column in columns))


def build_network(hyperparameters: dict[str, Any]) -> SimilarityNetwork:
    """Return an untrained network with the sizes in `hyperparameters`."""
    sizes = (hyperparameters[name] for name in ("width", "kernel", "heads", "key_size"))
    return SimilarityNetwork(*sizes)


def train_similarity_network(
    split: PairSplit, hyperparameters: dict[str, Any], epochs: int, seed: int
) -> tuple[SimilarityNetwork, History]:
    """Return the trained network and its history."""
    progress = iterate_with_progress(range(epochs), "BEBOP epochs")

    def iterate_batches() -> Iterator[Pairs]:
        next(progress)
        return split.training.iterate_batches(shuffle=True)

    def compute_loss(pairs: Pairs) -> Tensor:
        logits = network(pairs.signals, pairs.observed_mask)
        return binary_cross_entropy_with_logits(logits, pairs.similar)

    def compute_validation_loss() -> Tensor:
        logits = predict_logits(network, split.validation)
        return binary_cross_entropy_with_logits(logits, split.validation.similar)

    device = split.training.signals.device
    schedule = Schedule(epochs, hyperparameters["learning_rate"], PATIENCE, decay="plateau")
    with seed_torch(seed, device):
        network = build_network(hyperparameters).to(device)
        network.initialize_classifier(*next(split.training.iterate_batches(shuffle=True))[:2])
        (history,) = train_network(
            network, iterate_batches, compute_loss, compute_validation_loss, schedule
        )
    return network, history


def tune_hyperparameters(split: PairSplit, trials: int, epochs: int, seed: int) -> dict[str, Any]:
    """Minimize the validation loss by Bayesian search, starting from the paper's values."""
    import optuna

    def compute_objective(trial: optuna.Trial) -> float:
        trial.suggest_float("learning_rate", 1e-5, 3e-3, log=True)
        for name, sizes in SEARCHED_SIZES.items():
            trial.suggest_categorical(name, sizes)
        history = train_similarity_network(split, trial.params, epochs, seed)[1]
        return min(epoch["validation_loss"] for epoch in history)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=seed))
    study.enqueue_trial(PAPER_HYPERPARAMETERS)
    study.optimize(compute_objective, trials)
    return study.best_params


@torch.no_grad()
def predict_logits(network: SimilarityNetwork, pairs: Pairs) -> Tensor:
    """Return each pair's logit of being similar."""
    return torch.cat(
        [network(batch.signals, batch.observed_mask) for batch in pairs.iterate_batches()]
    )


def compute_pair_accuracies(network: SimilarityNetwork, split: PairSplit) -> dict[str, float]:
    """Return the test accuracy of `network`, and of a threshold on Pearson's r."""
    training, test = (
        (pairs.correlation.cpu().numpy()[:, None], pairs.similar.cpu().numpy())
        for pairs in (split.training, split.test)
    )
    threshold = DecisionTreeClassifier(max_depth=1).fit(*training)
    correct = (predict_logits(network, split.test) > 0) == split.test.similar.bool()
    return {
        "pair_accuracy": correct.float().mean().item(),
        "pearson_accuracy": threshold.score(*test),
    }
