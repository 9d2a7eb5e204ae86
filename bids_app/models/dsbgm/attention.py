"""Graph attention on dense graphs, with no gradient through an (n_regions, n_regions) matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

NEGATIVE_SLOPE = 0.2  # of the LeakyReLU, as in GAT
MIN_NORMALIZER = 1e-30  # avoids 0 / 0 at an isolated node


class GraphAttention(nn.Module):
    r"""One softmax over the neighbors in one or more graphs, each with its own features.

    .. math::
        x'_i = \frac{\sum_{(A, x)} \sum_j A_{ij} e^{\ell_{ij}} W x_j}
                    {\sum_{(A, x)} \sum_j A_{ij} e^{\ell_{ij}}},
        \qquad \ell_{ij} = \mathrm{LeakyReLU}(q^\top W x_i + k^\top W x_j)

    With one binary graph this is GAT. Graphs are symmetric and nonnegative, of shape
    (n_scans, n_regions, n_regions); features are (n_scans, n_channels, n_regions).
    """

    def __init__(self, in_channels: int, out_channels: int):
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(out_channels, in_channels)))
        self.query_key = nn.Parameter(nn.init.xavier_uniform_(torch.empty(2, out_channels)))

    def forward(self, *messages: tuple[Tensor, Tensor]) -> Tensor:
        graphs, features = zip(*messages, strict=True)
        # One product gives the values, a row of ones that will sum the weights, and both logits.
        projection = torch.cat(
            [functional.pad(self.weight, (0, 0, 0, 1)), self.query_key @ self.weight]
        )
        width = len(self.weight)
        ones = (torch.arange(width + 3, device=projection.device) == width)[:, None].to(projection)
        projected = [
            torch.baddbmm(ones, projection.expand(len(x), -1, -1), x).split([width + 1, 1, 1], 1)
            for x in features
        ]
        total = _aggregate_neighbors(graphs, *zip(*projected, strict=True))
        values, weights = total.split([width, 1], 1)
        return values / weights.clamp(MIN_NORMALIZER)


def _aggregate_neighbors(
    graphs: Sequence[Tensor],
    values: Sequence[Tensor],
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
) -> Tensor:
    """Sum the neighbors' `values`, weighted by `exp(logit - max_logit)`.

    Within each linear piece of the LeakyReLU, that weight factorizes into terms for i and for j.
    Edges are therefore split by the sign of their logit, with one matrix product for each sign.
    """
    max_keys = [key.detach().amax(-1, keepdim=True) for key in keys]
    max_logits = torch.stack(
        [query.detach() + max_key for query, max_key in zip(queries, max_keys, strict=True)]
    ).amax(0)
    max_logits = functional.leaky_relu(max_logits, NEGATIVE_SLOPE)
    terms = []
    for graph, value, query, key, max_key in zip(
        graphs, values, queries, keys, max_keys, strict=True
    ):
        # This is `where(logits > 0, graph, 0)`, which on a CPU is several times slower.
        positive_part = torch.ops.aten.threshold_backward(
            graph, key.detach().mT + query.detach(), 0
        )
        query, key = query + max_key, key - max_key
        for subgraph, slope in ((positive_part, 1), (graph - positive_part, NEGATIVE_SLOPE)):
            terms.append(
                (slope * query - max_logits).exp() * ((value * (slope * key).exp()) @ subgraph)
            )
    return sum(terms[1:], terms[0])
