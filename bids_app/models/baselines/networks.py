"""The five neural baselines.

Inputs are an unsigned graph with self-loops, (n_scans, n_regions, n_regions), and features,
(n_scans, n_regions, n_channels). Outputs are `scores`, and optionally a `penalty` for each scan's
loss.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import DenseGCNConv, dense_diff_pool

from bids_app.models.ensemble import Outputs
from bids_app.models.losses import INITIAL_DECODER_BIAS
from bids_app.models.matrices import matrix_to_vector
from bids_app.models.region_embedding import RegionEmbedding

WIDTH = 32
DROPOUT = 0.3


def _build_head(n_inputs: int, n_outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Dropout(DROPOUT), nn.Linear(n_inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, n_outputs)
    )


class GraphConvolution(nn.Module):
    """A graph convolution with a linear skip connection, against oversmoothing on dense graphs."""

    def __init__(self, n_inputs: int, n_outputs: int):
        super().__init__()
        self.convolution = DenseGCNConv(n_inputs, n_outputs)
        self.skip = nn.Linear(n_inputs, n_outputs, bias=False)

    def forward(self, graph: Tensor, x: Tensor) -> Tensor:
        return self.convolution(x, graph, add_loop=False) + self.skip(x)


class DiffPool(nn.Module):
    """Ying et al., 2018: regions are softly assigned to clusters, twice."""

    CLUSTER_COUNTS = (16, 4)
    AUXILIARY_WEIGHT = 0.1

    def __init__(self, n_channels: int, n_regions: int, n_outputs: int):
        super().__init__()
        sizes = (n_channels, WIDTH)
        self.embed = nn.ModuleList(GraphConvolution(size, WIDTH) for size in sizes)
        self.assign = nn.ModuleList(map(GraphConvolution, sizes, self.CLUSTER_COUNTS))
        self.last = GraphConvolution(WIDTH, WIDTH)
        self.head = _build_head(3 * WIDTH, n_outputs)

    def forward(self, graph: Tensor, x: Tensor) -> Outputs:
        readouts, penalty = [], x.new_zeros(len(x))
        for embed, assign, n_clusters in zip(
            self.embed, self.assign, self.CLUSTER_COUNTS, strict=True
        ):
            embedded, size = embed(graph, x).relu(), x.shape[1] / n_clusters
            readouts.append(embedded.mean(1))
            x, graph, link_loss, entropy_loss = dense_diff_pool(embedded, graph, assign(graph, x))
            x, penalty = x / size, penalty + self.AUXILIARY_WEIGHT * (link_loss + entropy_loss)
        readouts.append(self.last(graph, x).relu().mean(1))
        return {"scores": self.head(torch.cat(readouts, 1)), "penalty": penalty}


class SAGPool(nn.Module):
    """Lee et al., 2019: three self-attention pooling layers, each keeping half of the nodes."""

    def __init__(self, n_channels: int, n_regions: int, n_outputs: int):
        super().__init__()
        self.embed = nn.ModuleList(
            GraphConvolution(size, WIDTH) for size in (n_channels, WIDTH, WIDTH)
        )
        self.attend = nn.ModuleList(GraphConvolution(WIDTH, 1) for _ in self.embed)
        self.head = _build_head(2 * WIDTH, n_outputs)

    def forward(self, graph: Tensor, x: Tensor) -> Outputs:
        readouts = []
        for embed, attend in zip(self.embed, self.attend, strict=True):
            x = embed(graph, x).relu()
            attention, indices = attend(graph, x).topk((x.shape[1] + 1) // 2, 1)
            x = x.take_along_dim(indices, 1) * attention.tanh()
            graph = graph.take_along_dim(indices, 1).take_along_dim(indices.mT, 2)
            readouts.append(torch.cat([x.mean(1), x.amax(1)], 1))
        return {"scores": self.head(torch.stack(readouts).sum(0))}


class BrainCheby(nn.Module):
    """Ktena et al., 2018: two layers of Chebyshev filters, and a dense layer over the regions."""

    def __init__(self, n_channels: int, n_regions: int, n_outputs: int):
        super().__init__()
        sizes = ((n_channels, WIDTH), (WIDTH, WIDTH // 4))
        self.filters = nn.ModuleList(nn.Linear(n_inputs, 3 * size) for n_inputs, size in sizes)
        self.head = _build_head(n_regions * WIDTH // 4, n_outputs)

    def forward(self, graph: Tensor, x: Tensor) -> Outputs:
        scale = graph.sum(-1, keepdim=True).rsqrt()
        laplacian = -scale * graph * scale.mT  # minus the identity, so its spectrum is in [-1, 1]
        for layer in self.filters:
            zeroth, first, second = layer(x).chunk(3, -1)
            x = (zeroth - second + laplacian @ (first + 2 * laplacian @ second)).relu()
        return {"scores": self.head(x.flatten(1))}


class BrainNetCNN(nn.Module):
    """Kawahara et al., 2017: edge-to-edge, edge-to-node and node-to-graph filters.

    Its matrix is the first channels of the features, which must be each region's row of FC.
    """

    FEATURE_MAP_COUNT = 8
    NEGATIVE_SLOPE = 1 / 3

    def __init__(self, n_channels: int, n_regions: int, n_outputs: int):
        super().__init__()
        self.rows, self.columns = (
            nn.Linear(n_regions, self.FEATURE_MAP_COUNT),
            nn.Linear(n_regions, self.FEATURE_MAP_COUNT),
        )
        self.edge_to_node = nn.Linear(n_regions * self.FEATURE_MAP_COUNT, WIDTH // 2)
        self.node_to_graph = nn.Linear(n_regions * WIDTH // 2, WIDTH)
        self.head = _build_head(WIDTH, n_outputs)

    def forward(self, graph: Tensor, x: Tensor) -> Outputs:
        matrix = x[..., : x.shape[1]]
        edges = self._activate(self.rows(matrix)[:, :, None] + self.columns(matrix)[:, None])
        nodes = self._activate(self.edge_to_node(edges.flatten(2)))
        return {"scores": self.head(self._activate(self.node_to_graph(nodes.flatten(1))))}

    def _activate(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(x, self.NEGATIVE_SLOPE)


class VGAE(nn.Module):
    """Kipf and Welling, 2016: a variational autoencoder whose inner products give `edges`."""

    INITIAL_LOG_STD = -3.0  # keeps the initial sampling noise small relative to the means

    def __init__(
        self, n_channels: int, n_regions: int, n_outputs: int, has_embedding: bool = False
    ):
        super().__init__()
        self.hidden = GraphConvolution(n_channels, WIDTH)
        self.posterior = GraphConvolution(WIDTH, WIDTH)
        self.decoder_bias = nn.Parameter(torch.tensor(INITIAL_DECODER_BIAS))
        self.head = _build_head(WIDTH // 2, n_outputs)
        self.embedding = RegionEmbedding(n_regions, WIDTH // 2) if has_embedding else nn.Identity()

    def forward(self, graph: Tensor, x: Tensor) -> Outputs:
        mean, log_std = self.posterior(graph, self.hidden(graph, x).relu()).chunk(2, -1)
        log_std = log_std + self.INITIAL_LOG_STD
        latent = mean + log_std.exp() * torch.randn_like(mean) if self.training else mean
        latent = self.embedding(latent)
        divergence = (mean**2 + (2 * log_std).exp() - 1) / 2 - log_std
        return {
            "scores": self.head(mean.mean(1)),
            "edges": (
                matrix_to_vector(latent @ latent.mT) / WIDTH**0.5 + self.decoder_bias
            ).sigmoid(),
            "penalty": divergence.mean((1, 2)) / x.shape[1],
        }


ARCHITECTURES = {
    "diffpool": DiffPool,
    "sagpool": SAGPool,
    "braincheby": BrainCheby,
    "brainnetcnn": BrainNetCNN,
    "vgae": VGAE,
}
