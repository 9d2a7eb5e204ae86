"""A learned vector for each region, for networks whose inner products decode SC."""

import torch
from torch import Tensor, nn

INITIAL_STD = 0.05
# Multiplies the stored weights. The gradient of a mean over edges is otherwise smaller than the
# weight decay, and Adam's steps of 1e-3 are small relative to the logits of SC.
GAIN = 100


class RegionEmbedding(nn.Module):
    """Adds a learned array of `shape` to node embeddings: a linear map of one-hot region identity.

    Message passing on a nearly complete graph gives all nodes the same embedding, from which an
    inner product cannot decode SC.
    """

    def __init__(self, *shape: int):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) * INITIAL_STD / GAIN)

    def forward(self, x: Tensor) -> Tensor:
        return x + GAIN * self.weight
