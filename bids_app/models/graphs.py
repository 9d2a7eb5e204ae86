"""A scan as an attributed graph: signed FC, and five quantiles for each region."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_app.models.adjustment import CovariateResidualizer
from bids_app.models.matrices import apply_in_chunks, find_missing_regions, stack_fc
from bids_app.models.scans import Run, Scan

QUANTILES = (0.0, 0.25, 0.5, 0.75, 1.0)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GraphBuilder:
    """Builds graphs with missing values imputed and covariates regressed out.

    The node statistics are quantiles of the regional signals if all training scans have signals,
    and otherwise of the rows of FC.
    """

    uses_signals: bool
    fc_residualizer: CovariateResidualizer
    statistics_residualizer: CovariateResidualizer

    @classmethod
    def fit(
        cls, scans: Sequence[Scan], device: torch.device
    ) -> tuple["GraphBuilder", list[Tensor]]:
        """Return the fitted builder and the graphs of the training `scans`."""
        uses_signals = all(scan.runs for scan in scans)
        graphs = _compute_graphs(scans, uses_signals, device)
        residualizers = (CovariateResidualizer.fit(tensor, scans) for tensor in graphs)
        builder = cls(uses_signals, *residualizers)
        return builder, builder._remove_covariates(graphs, scans)

    @property
    def mean_fc(self) -> Tensor:
        """The training mean of FC, (n_regions, n_regions)."""
        return self.fc_residualizer.mean

    @property
    def mean_statistics(self) -> Tensor:
        """The training mean of the node statistics, (5, n_regions)."""
        return self.statistics_residualizer.mean

    def __call__(self, scans: Sequence[Scan]) -> list[Tensor]:
        """Return FC, (n_scans, n_regions, n_regions), and statistics, (n_scans, 5, n_regions)."""
        if self.uses_signals:
            warn_missing_signals(scans)
        graphs = _compute_graphs(scans, self.uses_signals, self.mean_fc.device)
        return self._remove_covariates(graphs, scans)

    def _remove_covariates(self, graphs: list[Tensor], scans: Sequence[Scan]) -> list[Tensor]:
        fc, statistics = graphs
        return [
            self.fc_residualizer(fc, scans).add_(self.mean_fc),
            self.statistics_residualizer(statistics, scans).add_(self.mean_statistics),
        ]


def warn_missing_signals(scans: Sequence[Scan]) -> None:
    """Log a warning if any of `scans` lacks the time series that a model was trained with."""
    if missing_count := sum(not scan.runs for scan in scans):
        log.warning(
            "%d scans have no time series, but the model was trained with time series. "
            "Their regional features are imputed with the training mean.",
            missing_count,
        )


def concatenate_signals(runs: Sequence[Run]) -> np.ndarray:
    """Concatenate the uncensored volumes of `runs`, each demeaned and divided by its overall RMS.

    This preserves the regions' relative amplitudes and removes the scanner's units. The result is
    (n_regions, n_volumes), with NaN where a region is missing or constant in a run.
    """
    normalized = []
    for run in runs:
        signals = run.signals[np.isfinite(run.signals).any(1)].T.astype(np.float32, order="C")
        signals[(signals == signals[:, :1]).all(1)] = np.nan
        signals -= signals.mean(1, keepdims=True)
        normalized.append(signals / np.sqrt(np.nanmean(signals**2)))
    return np.concatenate(normalized, 1)


def _compute_graphs(
    scans: Sequence[Scan], uses_signals: bool, device: torch.device
) -> list[Tensor]:
    fc = stack_fc(scans, device)
    if uses_signals:
        statistics = fc.new_tensor(np.stack([_compute_signal_quantiles(scan) for scan in scans]))
    else:
        statistics = apply_in_chunks(_compute_row_quantiles, fc)
    return [fc, statistics.masked_fill(find_missing_regions(fc)[:, None], torch.nan)]


def _compute_signal_quantiles(scan: Scan) -> np.ndarray:
    if not scan.runs:
        return np.full((len(QUANTILES), len(scan.fc)), np.nan)
    # `np.quantile` is several times faster on sorted input.
    return np.quantile(np.sort(concatenate_signals(scan.runs)), QUANTILES, axis=1)


def _compute_row_quantiles(fc: Tensor) -> Tensor:
    diagonal = torch.eye(fc.shape[-1], dtype=torch.bool, device=fc.device)
    off_diagonal = fc.masked_fill(diagonal, torch.nan)
    return off_diagonal.nanquantile(fc.new_tensor(QUANTILES), -1).transpose(0, 1)
