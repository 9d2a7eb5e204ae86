"""The scale on which SC is predicted and scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_app.models.matrices import stack_sc_edges
from bids_app.models.scans import Scan
from bids_app.models.validation import InvalidInputError

UNIT_QUANTILE = 0.01  # of the nonzero connections; for counts, this is one streamline
MAX_SCALED_VALUE = 1.1  # of a prediction; the exponential of an outlier would overflow


@dataclass(frozen=True)
class SCScaler:
    """Maps the training SC to [0, 1] by `log(1 + sc / unit)`, or linearly if `unit` is None."""

    unit: float | None
    maximum: float

    @classmethod
    def fit(cls, matrices: Sequence[np.ndarray], logarithmic: bool = True) -> "SCScaler":
        """Fit to SC `matrices`, each (n_regions, n_regions). Scaled SC is independent of units."""
        triangles = (sc[np.triu_indices(len(sc), 1)] for sc in matrices)
        connections = np.concatenate([[], *(edges[edges > 0] for edges in triangles)])
        if not len(connections):
            raise InvalidInputError("The training SC has no positive connection. Add SC.")
        unit = float(np.quantile(connections, UNIT_QUANTILE)) if logarithmic else None
        return cls(unit, float(connections.max()))

    def scale(self, sc: np.ndarray) -> np.ndarray:
        """Map `sc` from its original units."""
        if self.unit is None:
            return sc / self.maximum
        return np.log1p(sc / self.unit) / float(np.log1p(self.maximum / self.unit))

    def unscale(self, scaled: np.ndarray) -> np.ndarray:
        """Clip `scaled` to [0, MAX_SCALED_VALUE], and map it to the original units."""
        scaled = scaled.clip(0, MAX_SCALED_VALUE)
        if self.unit is None:
            return scaled * self.maximum
        return self.unit * np.expm1(scaled * float(np.log1p(self.maximum / self.unit)))

    def scale_edges(self, scans: Sequence[Scan], device: torch.device) -> Tensor:
        """Return the scaled SC of `scans`, (n_scans, n_edges), with NaN where it is missing."""
        edges = stack_sc_edges(scans, torch.device("cpu")).numpy()
        return torch.from_numpy(self.scale(edges)).to(device)
