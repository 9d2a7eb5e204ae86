"""Prediction of a phenotype from BEBOP's maps, by ridge regression on all directed edges."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bids_app.models.references import RidgeEstimator
from bids_app.models.scans import Run, Scan

ACQUISITION_COVARIATES = ("scan length", "repetition time")
STEPS_PER_DOUBLING = 4  # runs that differ by less than 20% give similar maps


class BEBOPReadout(RidgeEstimator):
    """Ridge regression on scans whose `fc` is a directed map.

    A longer run gives a sharper map, so run length and repetition time are regressed out with the
    covariates. They are clipped to their range in the training scans.
    """

    def _fit(self, scans: list[Scan], targets: Tensor | None) -> None:
        timing = compute_acquisition_covariates(scans)
        self.acquisition_range_ = (np.fmin.reduce(timing), np.fmax.reduce(timing))
        super()._fit(self._add_acquisition_covariates(scans), targets)

    def _compute_scores(self, scans: list[Scan]) -> Tensor:
        return super()._compute_scores(self._add_acquisition_covariates(scans))

    def _extract_features(self, scans: list[Scan], candidate_index: int) -> Tensor:
        maps = np.stack([scan.fc.ravel() for scan in scans], dtype=np.float32)
        return torch.from_numpy(maps).to(self._device)

    def _add_acquisition_covariates(self, scans: list[Scan]) -> list[Scan]:
        timing = compute_acquisition_covariates(scans).clip(*self.acquisition_range_)
        return [
            replace(
                scan, covariates=row if scan.covariates is None else np.r_[scan.covariates, row]
            )
            for scan, row in zip(scans, timing, strict=True)
        ]


def compute_acquisition_covariates(scans: Sequence[Scan]) -> np.ndarray:
    """Return uncensored run length and repetition time, (n_scans, 2), on a rounded log scale.

    Both are NaN for a scan without time series.
    """

    def get_timing(run: Run) -> tuple[float, float]:
        n_volumes = max(1, np.isfinite(run.signals).any(axis=1).sum())
        return n_volumes * run.repetition_time, run.repetition_time

    timings = ([get_timing(run) for run in scan.runs] or [(np.nan, np.nan)] for scan in scans)
    log_timings = [np.log2(values).mean(axis=0) for values in timings]
    return np.round(STEPS_PER_DOUBLING * np.array(log_timings))
