"""The training loop of all networks: Adam, learning rate decay and early stopping."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import PolynomialLR, ReduceLROnPlateau

Batch = TypeVar("Batch")
History = list[dict[str, float]]  # one row for each epoch
DECAY_POWER = 0.9  # as in the DSBGM paper


@dataclass(frozen=True)
class Schedule:
    """Optimizer settings.

    `patience` counts epochs in which the validation loss has not improved by more than the
    fraction `tolerance`. The weights of epochs before `min_epochs` are never selected.
    """

    epochs: int
    learning_rate: float
    patience: int
    weight_decay: float = 0.0
    decay: Literal["polynomial", "plateau"] = "polynomial"
    tolerance: float = 0.0
    min_epochs: int = 0


@contextmanager
def seed_torch(seed: int, device: str | torch.device = "cpu") -> Iterator[None]:
    """Seed torch within the block, and restore the caller's random state afterward."""
    with torch.random.fork_rng([device] if torch.device(device).type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def train_network(
    network: nn.Module,
    iterate_batches: Callable[[], Iterable[Batch]],
    compute_loss: Callable[[Batch], Tensor],
    compute_validation_loss: Callable[[], Tensor],
    schedule: Schedule,
) -> list[History]:
    """Train `network` in place, and restore the weights with the lowest validation loss.

    A loss is a scalar, or has shape (n_ensembles, n_members) if the weights stack all those members
    on their first axis. Each member then keeps its own best epoch, which may be the initialization.
    The host synchronizes with the device once in each epoch.

    Parameters
    ----------
    network : Module
    iterate_batches : callable
        Returns the batches of one epoch.
    compute_loss, compute_validation_loss : callable
        Return the loss of one batch, and of the validation set.
    schedule : Schedule

    Returns
    -------
    histories : list of History
        One for each ensemble. It ends when no member has improved for `schedule.patience` epochs.
    """
    optimizer = torch.optim.Adam(
        network.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    polynomial = PolynomialLR(optimizer, schedule.epochs, DECAY_POWER)
    plateau = ReduceLROnPlateau(optimizer, factor=0.5, patience=schedule.patience // 2)

    def train_batch(batch: Batch) -> Tensor:
        loss = compute_loss(batch)
        optimizer.zero_grad()
        loss.sum().backward()
        optimizer.step()
        return torch.atleast_2d(loss.detach())

    early_stopping = EarlyStopping(network, compute_validation_loss, schedule)
    histories: list[History] = [[] for _ in early_stopping.best_loss]
    active = list(range(len(histories)))
    for epoch in range(1, schedule.epochs + 1):
        network.train()
        losses = torch.stack([train_batch(batch) for batch in iterate_batches()]).mean((0, 2))
        metrics = torch.stack([losses, *early_stopping.update(epoch)])
        training, validation, epochs_without_improvement = metrics.tolist()
        for i in active:
            histories[i].append(
                {"epoch": epoch, "training_loss": training[i], "validation_loss": validation[i]}
            )
        active = [i for i in active if epochs_without_improvement[i] < schedule.patience]
        if not active:
            break
        if schedule.decay == "plateau":
            plateau.step(sum(validation))
        else:
            polynomial.step()
    network.load_state_dict(early_stopping.best_weights)
    return histories


class EarlyStopping:
    """Tracks, on the device, each member's weights with the lowest validation loss."""

    def __init__(self, network: nn.Module, compute_loss: Callable[[], Tensor], schedule: Schedule):
        self.network, self.compute_loss, self.schedule = network, compute_loss, schedule
        self.best_weights = {name: value.clone() for name, value in network.state_dict().items()}
        self.best_loss = self.reference_loss = self._evaluate()
        self.epochs_without_improvement = torch.zeros_like(self.best_loss)

    def update(self, epoch: int) -> tuple[Tensor, Tensor]:
        """Validate, and return each ensemble's loss and its epochs without improvement."""
        loss = self._evaluate()
        active = (self.epochs_without_improvement < self.schedule.patience).any(1, keepdim=True)
        is_forced = epoch <= self.schedule.min_epochs
        improved = ((loss < self.best_loss) | is_forced) & active
        member_mask = improved.flatten().squeeze()
        for name, value in self.network.state_dict().items():
            mask = member_mask.reshape(member_mask.shape + (1,) * (value.ndim - member_mask.ndim))
            self.best_weights[name] = torch.where(mask, value, self.best_weights[name])
        self.best_loss = torch.where(improved, loss, self.best_loss)
        threshold = self.reference_loss * (1 - self.schedule.tolerance)
        significant = improved & ((loss < threshold) | is_forced)
        self.reference_loss = torch.where(significant, loss, self.reference_loss)
        self.epochs_without_improvement.add_(1).masked_fill_(significant, 0)
        return loss.mean(1), self.epochs_without_improvement.amin(1)

    @torch.no_grad()
    def _evaluate(self) -> Tensor:
        self.network.eval()
        return torch.atleast_2d(self.compute_loss())
