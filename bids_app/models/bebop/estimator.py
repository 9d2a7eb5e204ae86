"""BEBOP: a directed connectivity map of each run, estimated without phenotypes."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_scalar
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from bids_app.device import select_device
from bids_app.models.bebop import pairs
from bids_app.models.bebop.mapping import DirectionMapper
from bids_app.models.bebop.signals import PreprocessedRun, preprocess_run
from bids_app.models.bebop.similarity import SimilarityNetwork
from bids_app.models.scans import Run, Scan
from bids_app.models.training import History
from bids_app.models.validation import RandomState, check_choice, check_device, resolve_seed

PRETRAINED_WEIGHTS = Path(__file__).with_name("direction.safetensors")
DENSE_COEFFICIENTS = Path(__file__).with_name("dense.safetensors")
LINK_WEIGHTS = Path(__file__).with_name("links.safetensors")


class Maps(NamedTuple):
    """The maps of one run, each (n_regions, n_regions), from row to column.

    `strength` is in [0, 1], with a zero diagonal. `direction` is antisymmetric, and positive where
    the row drives the column. `confidence` is the probability that its sign is correct. All are NaN
    for a missing or constant region.
    """

    strength: np.ndarray
    direction: np.ndarray
    confidence: np.ndarray


class BEBOP(BaseEstimator):
    """Bidirectional deep brain connectivity mapping.

    Parameters
    ----------
    preset : {"default", "paper"}, default="default"
        Use the default networks, which are pretrained on simulations, or train the published
        similarity network, whose `strength` is a distance. Among many densely coupled regions,
        the default reads direction only from moments that a Gaussian process does not have.
    tune : int, default=0
        Trials of Bayesian hyperparameter search, with `preset="paper"`.
    epochs : int, default=25
        Maximum number of training epochs, with `preset="paper"`.
    device : {"cpu", "cuda", "auto"}, default="cpu"
        The torch device.
    random_state : int, RandomState or None, default=0
        Controls the data split, the initial weights and the search, with `preset="paper"`.

    Attributes
    ----------
    history_ : list of dict
        The training and validation loss of each epoch.
    hyperparameters_, accuracies_ : dict
        The similarity network's settings and test accuracies; empty with `preset="default"`.

    Examples
    --------
    >>> import numpy as np
    >>> from bids_app.models.scans import Run
    >>> run = Run(np.random.default_rng(0).normal(size=(100, 5)), repetition_time=2.0)
    >>> (maps,) = BEBOP().fit([]).map_runs([run])
    >>> maps.direction.shape
    (5, 5)
    """

    def __init__(
        self,
        preset: Literal["default", "paper"] = "default",
        tune: int = 0,
        epochs: int = 25,
        device: str | torch.device = "cpu",
        random_state: RandomState = 0,
    ) -> None:
        self.preset = preset
        self.tune = tune
        self.epochs = epochs
        self.device = device
        self.random_state = random_state

    def fit(self, X: Sequence[Scan], y: None = None) -> Self:
        """Load the pretrained network, or train the paper's network.

        Parameters
        ----------
        X : sequence of Scan
            Scans with `runs`. The default preset does not use them, so `X` may be empty.
        y : None
            Ignored.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        check_choice(self.preset, "preset", ("default", "paper"))
        check_scalar(self.tune, "tune", Integral, min_val=0)
        check_scalar(self.epochs, "epochs", Integral, min_val=1)
        check_device(self.device)
        seed = resolve_seed(self.random_state)
        if invalid_types := [type(scan).__name__ for scan in X if not isinstance(scan, Scan)]:
            raise TypeError(f"X must contain Scan objects with runs; got {invalid_types[0]}.")
        self.history_: History = []
        self.accuracies_: dict[str, float] = {}
        self.hyperparameters_: dict[str, float] = {}
        if self.preset == "default":
            paths = (PRETRAINED_WEIGHTS, DENSE_COEFFICIENTS, LINK_WEIGHTS)
            self.weights_ = {key: value for path in paths for key, value in load_file(path).items()}
            return self

        split = pairs.split_pairs(X, seed, select_device(self.device))
        self.hyperparameters_ = (
            pairs.tune_hyperparameters(split, self.tune, self.epochs, seed)
            if self.tune
            else pairs.PAPER_HYPERPARAMETERS
        )
        network, self.history_ = pairs.train_similarity_network(
            split, self.hyperparameters_, self.epochs, seed
        )
        self.weights_ = dict(network.state_dict())
        self.accuracies_ = pairs.compute_pair_accuracies(network, split)
        return self

    def map_runs(self, runs: Iterable[Run]) -> Iterator[Maps]:
        """Estimate the directed connectivity of each run, independently of the others.

        Parameters
        ----------
        runs : iterable of Run
            Time series of shape (n_volumes, n_regions), with their repetition time in seconds.

        Yields
        ------
        maps : Maps
            All NaN for a run with fewer than 2 valid regions or less than 30 s of data.
        """
        check_is_fitted(self, "weights_")
        device = select_device(self.device)
        mapper: SimilarityNetwork | DirectionMapper
        if self.preset == "paper":
            mapper = pairs.build_network(self.hyperparameters_).to(device).eval()
            mapper.load_state_dict(self.weights_)
        else:
            mapper = DirectionMapper(self.weights_, device)
        for run in runs:
            signals = preprocess_run(run)
            maps = np.full(
                (3, len(signals.region_mask), len(signals.region_mask)), np.nan, np.float32
            )
            if signals.is_mappable:
                indices = np.flatnonzero(signals.region_mask)
                maps[:, indices[:, None], indices] = _compute_maps(mapper, signals, device)
            yield Maps(*maps)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        return tags


@torch.inference_mode()
def _compute_maps(
    mapper: SimilarityNetwork | DirectionMapper, run: PreprocessedRun, device: torch.device
) -> np.ndarray:
    if isinstance(mapper, SimilarityNetwork):
        values, observed_mask, _ = run.to_tensors(device)
        strength = scale_min_max(mapper.compute_distances(values, observed_mask))
        direction = strength - strength.T
        confidence = torch.full_like(strength, 0.5)  # its labels have no direction
    else:
        link_probability, direction = mapper.compute_link_and_direction(run)
        strength = scale_min_max(link_probability * (1 + direction) / 2)
        confidence = (1 + direction.abs()) / 2
    return torch.stack([strength, direction, confidence]).cpu().numpy()


def scale_min_max(matrix: Tensor) -> Tensor:
    """Scale the off-diagonal entries of `matrix` to [0, 1], and set the diagonal to 0."""
    off_diagonal = ~torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)
    low, high = matrix[off_diagonal].aminmax()
    return (matrix - low) / (high - low).clamp(min=1e-12) * off_diagonal
