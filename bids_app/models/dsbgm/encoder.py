"""The signed graph encoder and its two heads.

Graphs are (n_scans, n_regions, n_regions), and features (n_scans, n_channels, n_regions).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bids_app.models.dsbgm.attention import GraphAttention


def split_signed_graph(fc: Tensor, weighted: bool) -> tuple[Tensor, Tensor]:
    """Return the positive and the negative graph. FC's diagonal provides self-loops."""
    weights = fc if weighted else fc.sign()
    return weights.relu(), (-weights).relu()


def _build_layers(in_channels: int, width: int, n_layers: int) -> nn.ModuleList:
    return nn.ModuleList(
        GraphAttention(size, width) for size in [in_channels] + [width] * (n_layers - 1)
    )


class BalancedUnbalancedEncoder(nn.Module):
    """Equations 1 to 6: a negative edge turns balanced features into unbalanced ones, and back."""

    def __init__(self, in_channels: int, width: int, n_layers: int):
        super().__init__()
        self.balanced = _build_layers(in_channels, width, n_layers)
        self.unbalanced = _build_layers(in_channels, width, n_layers)

    def forward(self, positive: Tensor, negative: Tensor, x: Tensor) -> Tensor:
        balanced = self.balanced[0]((positive, x)).relu()
        unbalanced = self.unbalanced[0]((negative, x)).relu()
        for balanced_layer, unbalanced_layer in list(
            zip(self.balanced, self.unbalanced, strict=True)
        )[1:]:
            balanced, unbalanced = (
                balanced_layer((positive, balanced), (negative, unbalanced)).relu(),
                unbalanced_layer((positive, unbalanced), (negative, balanced)).relu(),
            )
        return torch.cat([balanced, unbalanced], 1)


class PositiveNegativeEncoder(nn.Module):
    """Separate graph attention layers on the positive graph and on the negative graph."""

    def __init__(self, in_channels: int, width: int, n_layers: int):
        super().__init__()
        self.positive = _build_layers(in_channels, width, n_layers)
        self.negative = _build_layers(in_channels, width, n_layers)

    def forward(self, positive: Tensor, negative: Tensor, x: Tensor) -> Tensor:
        x_positive = x_negative = x
        for positive_layer, negative_layer in zip(self.positive, self.negative, strict=True):
            x_positive, x_negative = (
                positive_layer((positive, x_positive)).relu(),
                negative_layer((negative, x_negative)).relu(),
            )
        return torch.cat([x_positive, x_negative], 1)


HEADS = {"bue": BalancedUnbalancedEncoder, "pne": PositiveNegativeEncoder}


class SignedGraphEncoder(nn.Module):
    """Returns each head's output, projected to `width` channels by a shared linear map."""

    def __init__(self, in_channels: int, width: int, n_layers: int, heads: Sequence[str]):
        super().__init__()
        self.heads = nn.ModuleDict(
            {name: HEADS[name](in_channels, width, n_layers) for name in heads}
        )
        self.fusion = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, 2 * width)))

    def forward(self, positive: Tensor, negative: Tensor, x: Tensor) -> list[Tensor]:
        fusion = self.fusion.expand(len(x), -1, -1)
        return [fusion @ head(positive, negative, x) for head in self.heads.values()]
