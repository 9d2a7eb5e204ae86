"""Base class of the baselines, which remove the signs from FC."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bids_app.models.estimator import ConnectomeEstimator, Task
from bids_app.models.scans import Scan
from bids_app.models.validation import RandomState, check_choice

POLARITIES: dict[str, Callable] = {"absolute": np.abs, "positive": lambda fc: fc.clip(0)}


class UnsignedEstimator(ConnectomeEstimator):
    """An estimator whose input is the `absolute` value or the `positive` part of FC."""

    def __init__(
        self,
        task: Task = "classification",
        *,
        polarity: str = "absolute",
        device: str = "cpu",
        random_state: RandomState = 0,
    ):
        super().__init__(task, device=device, random_state=random_state)
        self.polarity = polarity

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice(self.polarity, "polarity", POLARITIES)

    def _preprocess(self, scans: list[Scan]) -> list[Scan]:
        remove_signs = POLARITIES[self.polarity]
        return [replace(scan, fc=remove_signs(scan.fc)) for scan in scans]
