"""Training of network ensembles, with those of several cross-validation folds in one batch.

A fit has three phases. An estimator *prepares* its training tasks; compatible tasks of all fits
are *trained* as one stacked ensemble; each estimator *finalizes* its state from the results. Each
task keeps its own mini-batches and its own stopping epoch.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bids_app.models.ensemble import Ensemble, Outputs
from bids_app.models.scans import Scan, assign_inner_folds, compute_participant_weights
from bids_app.models.training import History, Schedule, seed_torch, train_network

Batch = tuple[Tensor, Tensor]  # scan indices and sample weights
# FC entries in one mini-batch of all members; only large atlases reach it. It is independent of
# the free memory, because the batch size changes the result.
MAX_BATCH_VALUES = 2**24
MIN_BATCH_SIZE = 16  # when batches are reduced to add steps; smaller ones have noisy gradients


@dataclass(frozen=True)
class TrainingConfig:
    """Training settings. Member i is validated on the i-th of `n_folds` inner folds.

    A small cohort gets batches below `batch_size`, and then repeated passes, so that an epoch has
    `min_steps_per_epoch`.
    """

    schedule: Schedule
    batch_size: int
    n_members: int
    n_folds: int
    min_steps_per_epoch: int = 1


TRAINING_CONFIGS = {
    "paper": TrainingConfig(
        Schedule(500, 1e-3, 100, weight_decay=1e-5, tolerance=0.01),
        batch_size=128,
        n_members=1,
        n_folds=5,
        min_steps_per_epoch=8,  # as in the paper's cohorts of 1,200 and 1,300 participants
    ),
    "default": TrainingConfig(
        Schedule(50, 3e-3, 3, weight_decay=1e-5, tolerance=0.01, min_epochs=6),
        batch_size=32,
        n_members=3,
        n_folds=3,
        min_steps_per_epoch=4,
    ),
}


@dataclass(frozen=True)
class TrainingResult:
    """The members' weights and history, and the scores of the scans at `validation_indices`."""

    weights: dict[str, Tensor]
    history: History
    validation_indices: Tensor
    validation_scores: Tensor

    def compute_validation_loss(
        self, loss: Callable[[Tensor, Tensor], Tensor], scans: Sequence[Scan]
    ) -> float:
        """Return the mean `loss` of the validation scores, weighted by participant."""
        scores, indices = self.validation_scores, self.validation_indices
        weights = scores.new_tensor(compute_participant_weights(scans))[indices]
        return float(weights @ loss(scores, indices) / weights.sum())


class TrainingTask:
    """An untrained ensemble with its data, loss and inner folds.

    Parameters
    ----------
    build_network : callable
        Returns a network that maps `inputs` to outputs that include `scores`.
    inputs : sequence of Tensor of shape (n_scans, ...)
        The first is FC.
    loss : callable
        Maps outputs and scan indices, (n_members, batch_size), to the loss of each scan.
    scans : sequence of Scan
        Define the sample weights and the groups of the inner folds.
    targets : Tensor of shape (n_scans, n_outputs), or None
        Stratify the inner folds.
    config : TrainingConfig
    seed : int
    architecture : hashable, optional
        Distinguishes networks whose parameters have the same shapes.

    Attributes
    ----------
    batch_key : hashable
        Tasks with equal keys can be trained together.
    """

    def __init__(
        self,
        build_network: Callable[[], nn.Module],
        inputs: Sequence[Tensor],
        loss: Callable[[Outputs, Tensor], Tensor],
        scans: Sequence[Scan],
        targets: Tensor | None,
        config: TrainingConfig,
        seed: int,
        architecture: Hashable = None,
    ):
        self.inputs, self.loss, self.schedule, self.seed = inputs, loss, config.schedule, seed
        strata = None if targets is None else targets.cpu().numpy()
        folds = torch.as_tensor(assign_inner_folds(scans, strata, config.n_folds, seed))
        device = inputs[0].device
        validation_mask = (folds == folds.unique()[: config.n_members, None]).to(device)
        with seed_torch(seed, device):
            self.networks = [build_network() for _ in validation_mask]
            generator = torch.Generator().set_state(torch.get_rng_state())

        max_batch_size = MAX_BATCH_VALUES // (len(self.networks) * inputs[0][0].numel())
        batch_size = max(1, min(config.batch_size, max_batch_size))
        weights = inputs[0].new_tensor(compute_participant_weights(scans))
        self.training_batches = _BatchSampler(
            weights * ~validation_mask, batch_size, generator, config.min_steps_per_epoch
        )
        self.validation_batches = _BatchSampler(weights * validation_mask, batch_size, generator)
        shapes = tuple(weight.shape for network in self.networks for weight in network.parameters())
        batch_counts = self.training_batches.n_steps, self.validation_batches.n_steps
        self.batch_key = (architecture, shapes, self.schedule, batch_counts)


@dataclass(frozen=True)
class PreparedFit:
    """The training `tasks` of one fit, and the function that receives their results."""

    tasks: Sequence[TrainingTask] = ()
    finalize: Callable[[list[TrainingResult]], None] = lambda results: None


def complete_fits(fits: Sequence[PreparedFit]) -> None:
    """Train and finalize `fits`. Up to rounding, each has the result that it would have alone."""
    groups: dict[Hashable, list[TrainingTask]] = defaultdict(list)
    for fit in fits:
        # The tasks of one fit are trained in turn, so that tuning needs no more memory.
        for index, task in enumerate(fit.tasks):
            groups[index, task.batch_key].append(task)
    results: dict[TrainingTask, TrainingResult] = {}
    for tasks in groups.values():
        results |= zip(tasks, train_ensembles(*tasks), strict=True)
    for fit in fits:
        fit.finalize([results[task] for task in fit.tasks])


def train_ensembles(*tasks: TrainingTask) -> list[TrainingResult]:
    """Train tasks with the same `batch_key` as one stacked ensemble.

    Networks with dropout must be trained one task at a time, as tasks share the random state.
    """
    device = tasks[0].inputs[0].device
    ensemble = Ensemble([network for task in tasks for network in task.networks]).to(device)

    def iterate_training() -> Iterator[Batch]:
        return _stack_batches(task.training_batches for task in tasks)

    def iterate_validation() -> Iterator[Batch]:
        return _stack_batches(task.validation_batches for task in tasks)

    def compute_outputs(indices: Tensor) -> list[Outputs]:
        inputs = (
            [tensor[index] for tensor in task.inputs]
            for task, index in zip(tasks, indices, strict=True)
        )
        return _split_by_task(ensemble(*map(torch.cat, zip(*inputs, strict=True))), len(tasks))

    def compute_loss(batch: Batch) -> Tensor:
        indices, sample_weights = batch
        by_task = zip(tasks, compute_outputs(indices), indices, strict=True)
        losses = [task.loss(outputs, index) for task, outputs, index in by_task]
        return (torch.stack(losses) * sample_weights).sum(-1)

    def compute_validation_loss() -> Tensor:
        return torch.stack([compute_loss(batch) for batch in iterate_validation()]).mean(0)

    with seed_torch(tasks[0].seed, device):
        histories = train_network(
            ensemble, iterate_training, compute_loss, compute_validation_loss, tasks[0].schedule
        )
    ensemble.eval().requires_grad_(False)
    batches = [
        (indices, sample_weights > 0, [outputs["scores"] for outputs in compute_outputs(indices)])
        for indices, sample_weights in iterate_validation()
    ]
    results = []
    for i, weights in enumerate(_split_by_task(ensemble.weights, len(tasks))):
        validation_indices = torch.cat([indices[i][mask[i]] for indices, mask, _ in batches])
        validation_scores = torch.cat([scores[i][mask[i]] for _, mask, scores in batches])
        results.append(TrainingResult(weights, histories[i], validation_indices, validation_scores))
    return results


def _split_by_task(tensors: dict[str, Tensor], n_tasks: int) -> list[dict[str, Tensor]]:
    """Split tensors along their first axis, which holds the members of all tasks."""
    chunks = zip(*(tensor.chunk(n_tasks) for tensor in tensors.values()), strict=True)
    return [dict(zip(tensors, chunk, strict=True)) for chunk in chunks]


def _stack_batches(samplers: Iterable[Iterable[Batch]]) -> Iterator[Batch]:
    """Stack batches to (n_tasks, n_members, batch_size), padding smaller ones with zero weight."""
    for batches in zip(*samplers, strict=True):
        indices, sample_weights = (
            pad_sequence([tensor.T for tensor in tensors]).movedim(0, -1)
            for tensors in zip(*batches, strict=True)
        )
        yield indices, sample_weights


class _BatchSampler:
    """Shuffled batches, (n_members, batch_size), from sample `weights`, (n_members, n_scans).

    A member with fewer scans is padded with scans of zero weight. The weights of a batch sum to 1
    on average. Random numbers are drawn on the CPU, so that every device gets the same batches.
    """

    def __init__(
        self, weights: Tensor, batch_size: int, generator: torch.Generator, min_steps: int = 1
    ):
        self.n_samples = int((weights > 0).sum(1).max())
        min_batches = min(min_steps, self.n_samples // MIN_BATCH_SIZE)
        self.n_batches = max(-(-self.n_samples // batch_size), min_batches)
        self.n_steps = max(self.n_batches, min_steps)
        self.weights = weights / weights.sum(1, keepdim=True) * self.n_batches
        self.generator = generator

    def __iter__(self) -> Iterator[Batch]:
        for first_step in range(0, self.n_steps, self.n_batches):
            sort_keys = torch.rand(self.weights.shape, generator=self.generator).to(self.weights)
            order = (sort_keys + (self.weights == 0)).argsort(1)
            batches = order[:, : self.n_samples].tensor_split(self.n_batches, 1)
            for indices in batches[: self.n_steps - first_step]:
                yield indices, self.weights.gather(1, indices)
