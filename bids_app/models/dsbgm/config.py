"""The presets, ablations and loss weights of DSBGM."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from bids_app.models.validation import check_choice

LossWeights = tuple[float, float]  # of the reconstruction loss and of the phenotype loss
LOSS_WEIGHT_GRID: list[LossWeights] = list(product((0.01, 0.1, 0.5, 1.0), (0.1, 1.0, 5.0)))


@dataclass(frozen=True)
class DSBGMConfig:
    """The architecture of a DSBGM.

    `region_specific` enables all extensions of the published network: weighted attention, rows of
    the feature block `network_block` as node features, an embedding and a readout for each region,
    and a decoder of the residual from the mean log SC. `has_linear_path` selects the ridge
    regressions; only models saved in formats 1 and 2 have both those and a network.

    `has_skip_connection` bypasses the encoder, which averages the nodes of a dense graph: from
    the node features to the readout if `region_specific`, else from region identity to the decoder.
    `encoder_gain` scales the encoder's part of that readout; at 1 it overfits before the skip
    connection has converged.
    """

    heads: tuple[str, ...] = ("bue", "pne")
    n_layers: int = 3
    width: int = 32
    has_decoder: bool = True
    has_network: bool = True
    region_specific: bool = False
    has_linear_path: bool = False
    has_skip_connection: bool = True
    network_block: str = "tangent-0.15"
    encoder_gain: float = 0.1


PRESETS = {
    "paper": DSBGMConfig(),
    "default": DSBGMConfig(n_layers=2, width=16, region_specific=True),
}
ABLATIONS = ("bue", "pne", "reconstruction", "graph", "linear")
MODALITIES = ("fc", "sc")


def build_config(preset: str, without: Collection[str]) -> DSBGMConfig:
    """Return the configuration of `preset` without the components named in `without`.

    The default preset is the ridge regressions. Ablating those, or a part of the network, selects
    its network.
    """
    check_choice(preset, "preset", PRESETS)
    if isinstance(without, str) or not isinstance(without, Collection):
        raise TypeError(f"without must be a tuple of component names; got {without!r}.")
    for component in without:
        check_choice(component, "Each item of without", ABLATIONS)
    full = PRESETS[preset]
    has_linear_path = full.region_specific and (
        not without or ("graph" in without and "linear" not in without)
    )
    config = replace(
        full,
        heads=tuple(head for head in full.heads if head not in without),
        has_decoder="reconstruction" not in without,
        has_network="graph" not in without and not has_linear_path,
        has_linear_path=has_linear_path,
    )
    network_has_features = config.has_network and (config.heads or config.region_specific)
    if not (has_linear_path or network_has_features):
        raise ValueError(f"without={without!r} removes every predictor of preset={preset!r}.")
    return config


def get_paper_loss_weights(target: str | None) -> LossWeights:
    """Return the paper's loss weights for the phenotype named `target`."""
    return (0.1, 1.0) if (target or "").lower() in ("sex", "gender") else (0.5, 1.0)


def sample_loss_weights(first: LossWeights, n_trials: int, seed: int) -> list[LossWeights]:
    """Return `first`, then random other pairs of the paper's grid, up to `n_trials` in total."""
    order = np.random.default_rng(seed).permutation(len(LOSS_WEIGHT_GRID))
    others = [LOSS_WEIGHT_GRID[index] for index in order if LOSS_WEIGHT_GRID[index] != first]
    return [first, *others][: max(1, n_trials)]
