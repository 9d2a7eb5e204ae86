"""The network for small atlases: whether two regions are connected, and which is the driver."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, linear

from bids_app.device import compute_batch_size
from bids_app.models.bebop import statistics
from bids_app.models.bebop.statistics import compute_covariance, standardize

WIDTH = 48
BLOCK_COUNT = 4
PATH_CHANNELS = 12  # channels that carry messages between pairs
MOMENT_CHANNELS = 12  # learned moments of each kind
ENCODER_WIDTH = 32
CHANNEL_CHUNK_SIZE = 3  # bounds the size of temporaries for large atlases
# The largest sizes in pretraining. Larger sizes are clamped, which makes confidence conservative.
MAX_TRAINING_SAMPLES = 600
MAX_TRAINING_REGIONS = 120


class Convolution(nn.Linear):
    """A centered convolution over time whose weight is a matrix, as the Muon optimizer needs."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int) -> None:
        super().__init__(in_channels * kernel_size, out_channels)
        self.kernel_size = kernel_size

    def forward(self, series: Tensor) -> Tensor:
        """Map (n_signals, n_inputs, n_samples) to (n_signals, n_outputs, n_samples)."""
        return conv1d(
            series, self.weight.unflatten(1, (-1, self.kernel_size)), self.bias, padding="same"
        )


class PairStatistics(nn.Module):
    """Encode each region once, then relate the embeddings of every ordered pair."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Conv1d(1, 3, 15, padding="same", bias=False)
        with torch.no_grad():  # initialize as identity, high-pass and sharpening filters
            self.filters.weight.zero_()[:, 0, 7] = 1
            self.filters.weight[1, 0] -= torch.hann_window(17, periodic=False)[1:-1] / 8
            self.filters.weight[2, 0, 5:7] = torch.tensor([0.2, -0.7])
        self.encoder = nn.Sequential(
            Convolution(3, ENCODER_WIDTH, 7),
            nn.GELU(),
            Convolution(ENCODER_WIDTH, ENCODER_WIDTH, 3),
            nn.GELU(),
            Convolution(ENCODER_WIDTH, 3 * MOMENT_CHANNELS, 1),
        )
        n_fixed_channels = 3 * statistics.DEPENDENCE_CHANNELS + 2 * statistics.COUPLING_CHANNELS
        self.n_channels = n_fixed_channels + 3 * MOMENT_CHANNELS

    def forward(self, signals: Tensor, observed_mask: Tensor) -> Tensor:
        """Return features of shape (n_runs, n_regions, n_regions, n_channels)."""
        weights = (observed_mask / observed_mask.sum(-1, keepdim=True))[:, None, None]
        filtered = apply_per_region(self.filters, standardize(signals[:, None], weights))
        filtered = standardize(filtered, weights)
        embeddings = standardize(apply_per_region(self.encoder, filtered), weights)
        probes, queries, keys = embeddings.chunk(3, dim=1)

        high_passed = filtered[:, 1:2]
        correlation = compute_covariance(high_passed, high_passed, weights)
        learned = statistics.compute_residual_moments(
            compute_covariance(probes, high_passed, weights), correlation
        )
        channels = [
            statistics.compute_dependence(filtered, weights),
            statistics.compute_dynamic_coupling(filtered[:, 1:].detach(), weights),
            learned,
            learned @ statistics.compute_precision(correlation.detach(), 0.2),
            compute_covariance(queries, keys, weights),
        ]
        chunks = (chunk for tensor in channels for chunk in tensor.split(CHANNEL_CHUNK_SIZE, dim=1))
        return torch.cat([_compress(tensor) for tensor in chunks], dim=1).permute(0, 2, 3, 1)


def _compress(statistic: Tensor) -> Tensor:
    scaled = 7 * statistic  # gives most statistics a standard deviation near 1
    return scaled * (1 + scaled.abs()).rsqrt()


def apply_per_region(layer: nn.Module, signals: Tensor) -> Tensor:
    """Apply a layer over time to each region of (n_runs, n_channels, n_regions, n_samples)."""
    output = layer(signals.transpose(1, 2).flatten(0, 1))
    return output.unflatten(0, (len(signals), -1)).transpose(1, 2)


class ContextBlock(nn.Module):
    """Update each pair (i, j) from (j, i), from the other pairs of i and j, and from paths i-k-j.

    Neighbors are weighted by a learned gate, so that sums do not grow with unconnected regions.
    """

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.messages = nn.Linear(WIDTH, 4 * PATH_CHANNELS)
        self.regions = nn.Linear(2 * PATH_CHANNELS + WIDTH, 2 * WIDTH)
        self.pairs = nn.Linear(WIDTH, 2 * WIDTH)
        self.paths = nn.Linear(PATH_CHANNELS, WIDTH)
        self.update = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, pairs: Tensor) -> Tensor:
        """Map (n_runs, n_regions, n_regions, WIDTH) to the same shape."""
        state = self.norm(pairs)
        off_diagonal = 1 - torch.eye(pairs.shape[1], device=pairs.device)
        gate, value, first, second = self.messages(state).permute(0, 3, 1, 2).chunk(4, dim=1)
        gate = torch.sigmoid(gate - 2) * off_diagonal
        degree = 1 + gate.sum(-1, keepdim=True)

        neighbors = torch.cat([(gate * value).sum(-1, keepdim=True) / degree, degree.log()], 1)
        regions = torch.cat([neighbors[..., 0], state.diagonal(dim1=1, dim2=2)], dim=1)
        as_source, as_target = self.regions(regions.mT).chunk(2, dim=-1)

        gate = gate * degree.rsqrt()
        paths = ((gate * first) @ (gate * second).mT).permute(0, 2, 3, 1)
        updated = torch.empty_like(pairs)
        for rows, context in _iterate_pair_context(self.pairs, state, as_source, as_target):
            context.add_(self.paths(paths[:, rows].contiguous()))
            updated[:, rows] = self.update(context).add_(pairs[:, rows])
        return updated


def _iterate_pair_context(
    layer: nn.Linear, features: Tensor, as_source: Tensor, as_target: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Sum the contributions of the pairs (i, j) and (j, i) and the regions i and j to (i, j).

    The two halves of `layer` read (i, j) and (j, i). Rows are yielded in chunks that fit the cache.
    """
    forward_weight, backward_weight = layer.weight.chunk(2)
    as_target = as_target + layer.bias.view(2, -1).sum(0)
    chunk_size = compute_batch_size(4 * features[:, 0].numel(), features.device)
    for start in range(0, features.shape[1], chunk_size):
        rows = slice(start, start + chunk_size)
        forward = linear(features[:, rows].contiguous(), forward_weight)
        backward = linear(features[:, :, rows].contiguous(), backward_weight).transpose(1, 2)
        yield rows, forward.add_(backward).add_(as_source[:, rows, None]).add_(as_target[:, None])


class DirectionNetwork(nn.Module):
    """Pair statistics in the context of the whole network; equivariant to the order of regions."""

    def __init__(self) -> None:
        super().__init__()
        self.statistics = PairStatistics()
        self.pairs = nn.Linear(self.statistics.n_channels, 2 * WIDTH)
        self.regions = nn.Linear(self.statistics.n_channels, 2 * WIDTH)
        self.design = nn.Linear(3, WIDTH)
        self.blocks = nn.Sequential(*(ContextBlock() for _ in range(BLOCK_COUNT)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2))

    def forward(
        self, signals: Tensor, observed_mask: Tensor, repetition_time: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the logits that i and j are connected (symmetric), and that i is the driver.

        The arguments are (n_runs, n_regions, n_samples), (n_runs, n_samples) and (n_runs,); both
        results are (n_runs, n_regions, n_regions).
        """
        n_samples = observed_mask.sum(-1).clamp(max=MAX_TRAINING_SAMPLES)
        regions = torch.full_like(repetition_time, min(signals.shape[1], MAX_TRAINING_REGIONS))
        design = torch.stack([n_samples / 150, regions / 10, repetition_time.clamp(0.7, 3) / 2], -1)
        pairs = self._embed(self.statistics(signals, observed_mask), design)
        link_logits, direction_logits = self.head(self.blocks(pairs)).unbind(-1)
        return link_logits + link_logits.mT - 2, direction_logits - direction_logits.mT

    def _embed(self, features: Tensor, design: Tensor) -> Tensor:
        as_source, as_target = self.regions(features.diagonal(dim1=1, dim2=2).mT).chunk(2, dim=-1)
        as_source = as_source + self.design(design.log())[:, None]
        chunks = _iterate_pair_context(self.pairs, features, as_source, as_target)
        return torch.cat([context for _, context in chunks], dim=1)
