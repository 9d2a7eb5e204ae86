"""The networks of DSBGM: the signed graph encoder with a readout and an SC decoder."""

import torch
from torch import Tensor, nn

from bids_app.models.dsbgm.config import DSBGMConfig
from bids_app.models.dsbgm.encoder import SignedGraphEncoder, split_signed_graph
from bids_app.models.losses import INITIAL_DECODER_BIAS
from bids_app.models.matrices import matrix_to_vector
from bids_app.models.region_embedding import RegionEmbedding

INITIAL_EMBEDDING_STD = 0.3  # relative to features of unit scale
SKIP_GAIN = 1000  # of the mean over all node features; sets the step size of their readout


class PaperNetwork(nn.Module):
    """The published network: a sum readout, a linear output layer and an inner-product decoder.

    Inputs are FC, (n_scans, n_regions, n_regions), and features, (n_scans, n_channels, n_regions).
    Outputs are `regional` scores, (n_scans, n_outputs, n_regions), their sum `scores`, and with a
    decoder `edges`, (n_scans, n_edges).
    """

    def __init__(self, config: DSBGMConfig, n_channels: int, n_regions: int, n_outputs: int):
        super().__init__()
        self.has_decoder = config.has_decoder
        self.encoder = SignedGraphEncoder(n_channels, config.width, config.n_layers, config.heads)
        n_latent = config.width * len(config.heads)
        self.readout = nn.Parameter(torch.zeros(n_outputs, n_latent))
        self.bias = nn.Parameter(torch.zeros(n_outputs, 1))
        self.decoder_bias = nn.Parameter(torch.tensor(INITIAL_DECODER_BIAS))
        has_embedding = config.has_skip_connection and config.has_decoder
        self.embedding = RegionEmbedding(n_latent, n_regions) if has_embedding else nn.Identity()

    def forward(self, fc: Tensor, features: Tensor) -> dict[str, Tensor]:
        latent = torch.cat(self.encoder(*split_signed_graph(fc, weighted=False), features), 1)
        regional = self.readout @ latent + self.bias / fc.shape[-1]
        outputs = {"regional": regional, "scores": regional.sum(-1)}
        if self.has_decoder:
            latent = self.embedding(latent)
            outputs["edges"] = (matrix_to_vector(latent.mT @ latent) + self.decoder_bias).sigmoid()
        return outputs


class RegionSpecificNetwork(nn.Module):
    """The encoder with an embedding and a readout for each region. All outputs are initially 0.

    The first channels are a region's row of FC. Their projection is initialized with the leading
    eigenvectors of `mean_fc`, which describe a region by its coupling to the large-scale networks.
    With a skip connection, the readout also has a weight for each input feature of each region.
    """

    def __init__(self, config: DSBGMConfig, n_channels: int, mean_fc: Tensor, n_outputs: int):
        super().__init__()
        n_regions = len(mean_fc)
        width, n_latent = config.width, config.width * (1 + len(config.heads))
        self.has_decoder, self.encoder_gain = config.has_decoder, config.encoder_gain
        projection = torch.randn(width, n_channels) / n_channels**0.5
        eigenvectors = torch.linalg.eigh(mean_fc.cpu()).eigenvectors.T[-width:]
        projection[: len(eigenvectors), :n_regions] = eigenvectors
        self.projection = nn.Parameter(projection)
        self.embeddings = nn.Parameter(torch.randn(width, n_regions) * INITIAL_EMBEDDING_STD)
        self.encoder = SignedGraphEncoder(width, width, config.n_layers, config.heads)
        self.readout = nn.Parameter(torch.zeros(n_outputs, n_latent, n_regions))
        self.gains = nn.Parameter(torch.zeros(n_latent, n_regions))
        self.skip_readout = None
        if config.has_skip_connection:
            self.skip_readout = nn.Parameter(torch.zeros(n_outputs, n_channels, n_regions))

    def forward(self, fc: Tensor, features: Tensor) -> dict[str, Tensor]:
        x = self.projection.expand(len(fc), -1, -1) @ features + self.embeddings
        latent = torch.cat([x.relu(), *self.encoder(*split_signed_graph(fc, weighted=True), x)], 1)
        regional = self.encoder_gain * (latent[:, None] * self.readout).sum(2) / fc.shape[-1] ** 0.5
        if self.skip_readout is not None:
            skip_scores = (features[:, None] * self.skip_readout).mean(2) / fc.shape[-1]
            regional = regional + SKIP_GAIN * skip_scores
        outputs = {"regional": regional, "scores": regional.sum(-1)}
        if self.has_decoder:
            products = (latent * self.gains).mT @ latent
            outputs["edges"] = matrix_to_vector(products + products.mT)
        return outputs
