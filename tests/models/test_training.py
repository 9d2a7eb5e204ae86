import numpy as np
import pytest
import torch
from torch import nn

from bids_app.models.ensemble_training import TrainingConfig, TrainingTask, train_ensembles
from bids_app.models.scans import Scan, assign_inner_folds
from bids_app.models.training import Schedule, train_network


class ConstantNetwork(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(shape))

    def forward(self, fc):
        return {"scores": self.value.expand(len(fc), 1)}


def test_train_network_members_keep_their_best_epoch():
    network, optima = ConstantNetwork(3), torch.tensor([-1.0, 0.5, 1.0])
    (history,) = train_network(
        network,
        lambda: [None],
        lambda _: -network.value,
        lambda: (network.value - optima) ** 2,
        Schedule(epochs=1000, learning_rate=0.1, patience=4),
    )
    assert network.value.tolist() == pytest.approx([0, 0.5, 1], abs=0.01)
    assert len(history) == 14


def train_increasing_value(compute_validation_loss, **settings):
    """Raise a value by about 0.1 in each epoch; return the selected value and the epoch count."""
    network = ConstantNetwork(1)
    (history,) = train_network(
        network,
        lambda: [None],
        lambda _: -network.value,
        lambda: compute_validation_loss(network.value),
        Schedule(epochs=1000, learning_rate=0.1, patience=3, **settings),
    )
    return network.value.item(), len(history)


def test_train_network_min_epochs_overrides_better_initialization():
    assert train_increasing_value(torch.square, min_epochs=5) == (pytest.approx(0.5, abs=0.01), 8)


def test_train_network_improvements_below_tolerance_stop_training():
    value, epoch_count = train_increasing_value(lambda value: 100 - value, tolerance=0.01)
    assert (value, epoch_count) == (pytest.approx(0.3, abs=0.01), 3)


def test_training_task_small_cohort_gets_min_steps_per_epoch():
    config = TrainingConfig(Schedule(1, 0.1, 1), 128, n_members=1, n_folds=5, min_steps_per_epoch=8)
    scans = [Scan(np.eye(2))] * 50
    task = TrainingTask(ConstantNetwork, [torch.zeros(50, 2, 2)], None, scans, None, config, seed=0)
    assert [indices.shape for indices, _ in task.training_batches] == [(1, 20)] * 8


def test_train_network_stopped_ensemble_ignores_later_improvement():
    network = ConstantNetwork(2)

    def validation_loss():
        first, second = network.value
        two_minima = torch.minimum(
            (first - 0.2) ** 2, 100 * (first - 1) ** 2 - 1
        )  # the later is deeper
        return torch.stack([two_minima, (second - 2) ** 2])[:, None]

    schedule = Schedule(epochs=1000, learning_rate=0.1, patience=3)
    histories = train_network(
        network, lambda: [None], lambda _: -network.value[:, None], validation_loss, schedule
    )
    assert network.value.tolist() == pytest.approx([0.2, 2], abs=0.03)
    assert [len(history) for history in histories] == [2 + 3, 20 + 3]


def test_train_ensembles_member_excludes_its_validation_fold():
    scans = [Scan(np.eye(2), person=str(index // 2)) for index in range(14)]
    folds = torch.tensor(assign_inner_folds(scans, None, 3, seed=0))
    gradients = {}

    def loss(outputs, index):
        values = outputs["scores"][..., 0] * 1
        if values.requires_grad:
            values.register_hook(
                lambda sample_weights: gradients.update({len(gradients): (index, sample_weights)})
            )
        return values

    config = TrainingConfig(Schedule(1, 0.1, 1), batch_size=4, n_members=3, n_folds=3)
    (fit,) = train_ensembles(
        TrainingTask(ConstantNetwork, [torch.zeros(14, 2, 2)], loss, scans, None, config, seed=0)
    )

    index, sample_weights = (
        torch.cat(tensors, 1) for tensors in zip(*gradients.values(), strict=True)
    )
    for member in range(3):
        trained_on = index[member][sample_weights[member] > 0]
        assert trained_on.sort().values.tolist() == (folds != member).nonzero()[:, 0].tolist()
    assert sorted(fit.validation_indices.tolist()) == list(range(14))
    torch.testing.assert_close(
        fit.validation_scores[:, 0], fit.weights["value"][folds[fit.validation_indices]]
    )
