"""SC prediction in DSBGM. SC is scaled to [0, 1], and has shape (n_scans, n_edges)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor

from bids_app.models.adjustment import compute_participant_mean
from bids_app.models.dsbgm.features import Blocks
from bids_app.models.dsbgm.sc_regression import SCResidualRegressor
from bids_app.models.losses import PERTURBATION, add_perturbation
from bids_app.models.scans import Scan


@dataclass(frozen=True)
class SigmoidDecoder:
    """The published decoder: the network's sigmoid output is linearly scaled SC."""

    logarithmic: ClassVar = False

    @classmethod
    def fit(
        cls, sc: Tensor, blocks: Blocks, scans: Sequence[Scan], use_regressor: bool
    ) -> tuple[Self, Tensor]:
        """Return the decoder and the network's target."""
        return cls(), add_perturbation(sc)

    def predict(self, blocks: Blocks, network_edges: Tensor) -> Tensor:
        """Return SC from the network's output."""
        return network_edges - PERTURBATION


@dataclass(frozen=True)
class ResidualDecoder:
    """Log SC as the sum of its training mean and a linear prediction or the network's output."""

    logarithmic: ClassVar = True

    mean_sc: Tensor
    residual_std: Tensor
    regressor: SCResidualRegressor | None

    @classmethod
    def fit(
        cls, sc: Tensor, blocks: Blocks, scans: Sequence[Scan], use_regressor: bool
    ) -> tuple[Self, Tensor]:
        """Return the decoder and the network's target: the standardized residual of `sc`."""
        mean_sc, regressor = compute_participant_mean(sc, scans), None
        sc -= mean_sc
        if use_regressor:
            regressor = SCResidualRegressor.fit(blocks, mean_sc, sc.nan_to_num(), scans)
        residual_std = sc.square().nanmean().sqrt().clamp(1e-8)
        return cls(mean_sc, residual_std, regressor), sc / residual_std

    def predict(self, blocks: Blocks, network_edges: Tensor | None) -> Tensor:
        """Return SC from the feature `blocks` and the network's output, if there is a network."""
        sc = self.mean_sc
        if self.regressor:
            sc = sc + self.regressor(blocks)
        return sc if network_edges is None else sc + self.residual_std * network_edges
