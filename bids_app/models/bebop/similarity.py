"""The paper's network: an encoder, attention between two signals, and a similarity classifier."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d, max_pool1d, pad, relu

from bids_app.device import compute_batch_size

WINDOW_SAMPLES = 152  # the paper's input length
SAMPLES_PER_TOKEN = 4  # after two pooling layers


class CausalResidual(nn.Module):
    """Two convolutions and a skip connection. The output at a time depends on no later input."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.first = nn.Conv1d(width, width, kernel_size)
        self.second = nn.Conv1d(width, width, kernel_size)
        self.padding = (kernel_size - 1, 0)

    def forward(self, series: Tensor) -> Tensor:
        """Map (n_signals, width, n_samples) to the same shape."""
        hidden = relu(self.first(pad(series, self.padding)))
        return relu(series + self.second(pad(hidden, self.padding)))


class EncodingBlock(nn.Module):
    """Bidirectional GRU, causal residual convolution, layer normalization and max-pooling."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.recurrent = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.convolution = CausalResidual(width, kernel_size)
        self.norm = nn.LayerNorm(width)

    def forward(self, series: Tensor) -> Tensor:
        """Map (n_signals, n_samples, width) to (n_signals, n_samples / 2, width)."""
        features = self.convolution(self.recurrent(series)[0].mT).mT
        return max_pool1d(self.norm(features).mT, 2).mT


class FoldedAttention(nn.Module):
    """Multi-head attention, with each head's query-key and value-output matrices multiplied out.

    Each signal is then projected once for all its pairs. The key, value and output
    biases are omitted: they cancel in the softmax or in the distance.
    """

    def __init__(self, width: int, n_heads: int, key_size: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (
            nn.Parameter(torch.randn(n_heads, width, key_size) / size**0.5)
            for size in (width, width, width, n_heads * key_size)
        )
        self.query_bias = nn.Parameter(torch.zeros(n_heads, 1, key_size))

    def project(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """Return the folded keys and values of (n_signals, n_tokens, width).

        They are (n_signals, n_tokens * n_heads, width + 1), whose last column is for the query's
        bias, and (n_signals, n_tokens * n_heads, width).
        """
        query = torch.cat([self.query, self.query_bias], dim=1) / self.query.shape[-1] ** 0.5
        keys = torch.einsum("stw,hwv->sthv", embeddings, self.key @ query.mT)
        values = torch.einsum("stw,hwv->sthv", embeddings, self.value @ self.output.mT)
        return keys.flatten(1, 2), values.flatten(1, 2)

    def forward(
        self, embeddings: Tensor, keys: Tensor, values: Tensor, token_mask: Tensor | None
    ) -> Tensor:
        """Attend from `embeddings`, (n_signals or 1, n_queries, width), to the unmasked tokens."""
        scores = keys @ pad(embeddings, (0, 1), value=1.0).mT
        scores = scores.unflatten(1, (-1, len(self.query)))
        if token_mask is not None:
            scores = scores.masked_fill(~token_mask[:, :, None, None], -1e9)
        return scores.softmax(dim=1).flatten(1, 2).mT @ values


class SimilarityNetwork(nn.Module):
    """`D[a, b] = |attention(a, b) - attention(b, b)|`, as a root mean square over tokens."""

    def __init__(
        self, width: int = 64, kernel_size: int = 3, n_heads: int = 24, key_size: int = 80
    ):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(1, width),
            nn.ReLU(),
            EncodingBlock(width, kernel_size),
            EncodingBlock(width, kernel_size),
            nn.GRU(width, width // 2, batch_first=True, bidirectional=True),
        )
        self.attention = FoldedAttention(width, n_heads, key_size)
        self.mixer, self.classifier = nn.Linear(2, 2), nn.Linear(2, 1)

    def encode(self, signals: Tensor) -> Tensor:
        """Map (n_signals, n_samples) to (n_signals, n_tokens, width)."""
        return self.encoder(signals[..., None])[0]

    def forward(self, pairs: Tensor, observed_mask: Tensor) -> Tensor:
        """Return the logit that each of `pairs` (n_pairs, 2, n_samples) is similar."""
        return self.classifier(self.mixer(self.compute_pair_distances(pairs, observed_mask)))[:, 0]

    def compute_pair_distances(self, pairs: Tensor, observed_mask: Tensor) -> Tensor:
        """Return `D[b, a]` and `D[a, b]`, (n_pairs, 2); `observed_mask` is (n_pairs, n_samples)."""
        embeddings = self.encode(pairs.flatten(0, 1))
        partners = embeddings.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
        token_mask = compute_token_mask(observed_mask).repeat_interleave(2, dim=0)
        queries = torch.cat([partners, embeddings], dim=1)
        attended = self.attention(queries, *self.attention.project(embeddings), token_mask)
        cross_attended, self_attended = attended.chunk(2, dim=1)
        distances = ((cross_attended - self_attended) * token_mask[..., None]).norm(dim=(1, 2))
        return (distances / token_mask.sum(-1).clamp(min=1).sqrt()).reshape(-1, 2)

    def compute_squared_distances(self, signals: Tensor, observed_mask: Tensor) -> Tensor:
        """Return squared distances, summed over tokens, for `signals`, (n_regions, n_samples)."""
        embeddings = self.encode(signals)[:, compute_token_mask(observed_mask[None])[0]]
        keys, values = self.attention.project(embeddings)
        self_attended = self.attention(embeddings, keys, values, None)

        n_regions, n_tokens, _ = embeddings.shape
        n_pairs = compute_batch_size(n_tokens * keys.shape[1], embeddings.device)
        n_sources, n_targets = min(n_pairs, n_regions), max(1, n_pairs // n_regions)
        squares = embeddings.new_empty(n_regions, n_regions)
        for b in (slice(start, start + n_targets) for start in range(0, n_regions, n_targets)):
            for a in (slice(start, start + n_sources) for start in range(0, n_regions, n_sources)):
                queries = embeddings[a].flatten(0, 1)[None]
                cross_attended = self.attention(queries, keys[b], values[b], None)
                differences = cross_attended.unflatten(1, (-1, n_tokens)) - self_attended[b, None]
                squares[a, b] = differences.square().sum(dim=(2, 3)).T
        return squares.fill_diagonal_(0)

    def compute_distances(self, signals: Tensor, observed_mask: Tensor) -> Tensor:
        """Return `D` (n_regions, n_regions) of a run, in windows of about the paper's length."""
        n_windows = max(1, round(len(observed_mask) / WINDOW_SAMPLES))
        squares, n_tokens = signals.new_zeros(len(signals), len(signals)), 0
        for window, mask in zip(
            signals.tensor_split(n_windows, 1), observed_mask.tensor_split(n_windows), strict=True
        ):
            if n_observed_tokens := int(compute_token_mask(mask[None]).sum()):
                squares += self.compute_squared_distances(window, mask)
                n_tokens += n_observed_tokens
        return (squares / n_tokens).sqrt()

    @torch.no_grad()
    def initialize_classifier(self, pairs: Tensor, observed_mask: Tensor) -> None:
        """Initialize the classifier to predict "similar" for a distance below the mean.

        At the paper's learning rate, training would not move a random bias this far.
        """
        std, mean = torch.std_mean(self.compute_pair_distances(pairs, observed_mask))
        self.mixer.weight.copy_(torch.eye(2, device=pairs.device) / std)
        self.mixer.bias.fill_(-mean / std)
        self.classifier.weight.fill_(-2)
        self.classifier.bias.zero_()


def compute_token_mask(observed_mask: Tensor) -> Tensor:
    """Return a mask, (n_signals, n_tokens), of the tokens whose samples are mostly observed."""
    return avg_pool1d(observed_mask.float(), SAMPLES_PER_TOKEN) > 0.5
