"""The two variants of DSBGM: their input features, their network, and their decoder and head."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from bids_app.models.dsbgm.config import DSBGMConfig
from bids_app.models.dsbgm.decoders import ResidualDecoder, SigmoidDecoder
from bids_app.models.dsbgm.features import SC_BLOCK, Blocks, FeatureExtractor, build_node_features
from bids_app.models.dsbgm.heads import BlendedHead, NetworkHead
from bids_app.models.dsbgm.network import PaperNetwork, RegionSpecificNetwork
from bids_app.models.graphs import GraphBuilder, warn_missing_signals
from bids_app.models.scans import Scan

# Whitening by the training mean is repeated in each fold. One such block is as accurate as three.
PHENOTYPE_BLOCKS = ("logarithm-0.01", "tangent-0.15", "logarithm-0.5", "precision")
RECONSTRUCTION_BLOCKS = ("tangent-0.01", "logarithm-0.15", "logarithm-0.5")


class Inputs(NamedTuple):
    """FC and node features for the network, and feature `blocks` for the linear path."""

    graphs: list[Tensor]
    blocks: Blocks


@dataclass(frozen=True)
class PaperBackbone:
    """The published model, whose node features are five quantiles."""

    decoder_type: ClassVar = SigmoidDecoder
    head_type: ClassVar = NetworkHead
    balances_classes: ClassVar = False

    config: DSBGMConfig
    graph_builder: GraphBuilder
    n_channels: int
    n_outputs: int

    @classmethod
    def fit(
        cls,
        config: DSBGMConfig,
        scans: Sequence[Scan],
        n_outputs: int,
        modalities: Collection[str],
        device: torch.device,
    ) -> tuple[Self, Inputs]:
        """Return the fitted backbone and the inputs of the training `scans`."""
        graph_builder, graphs = GraphBuilder.fit(scans, device)
        return cls(config, graph_builder, graphs[1].shape[1], n_outputs), Inputs(graphs, {})

    def transform(self, scans: Sequence[Scan]) -> Inputs:
        """Return the inputs of `scans`."""
        return Inputs(self.graph_builder(scans), {})

    def build_network(self) -> nn.Module:
        """Return an untrained network."""
        n_regions = len(self.graph_builder.mean_fc)
        return PaperNetwork(self.config, self.n_channels, n_regions, self.n_outputs)


@dataclass(frozen=True)
class DefaultBackbone:
    """The default model, which adds tangent-space and partial-correlation features."""

    decoder_type: ClassVar = ResidualDecoder
    head_type: ClassVar = BlendedHead
    balances_classes: ClassVar = True

    config: DSBGMConfig
    graph_builder: GraphBuilder | None
    n_channels: int
    n_outputs: int
    feature_extractor: FeatureExtractor

    @classmethod
    def fit(
        cls,
        config: DSBGMConfig,
        scans: Sequence[Scan],
        n_outputs: int,
        modalities: Collection[str],
        device: torch.device,
    ) -> tuple[Self, Inputs]:
        """Return the fitted backbone and the inputs of the training `scans`."""
        block_names = _select_blocks(config, scans, n_outputs, modalities)
        feature_extractor, blocks = FeatureExtractor.fit(scans, block_names, device)
        if not config.has_network:
            return cls(config, None, 0, n_outputs, feature_extractor), Inputs([], blocks)
        graph_builder, graphs = GraphBuilder.fit(scans, device)
        inputs = _build_network_inputs(config, graph_builder, graphs, blocks)
        n_channels = inputs.graphs[1].shape[1]
        return cls(config, graph_builder, n_channels, n_outputs, feature_extractor), inputs

    def transform(self, scans: Sequence[Scan]) -> Inputs:
        """Return the inputs of `scans`."""
        blocks = self.feature_extractor(scans)
        if builder := self.graph_builder:
            return _build_network_inputs(self.config, builder, builder(scans), blocks)
        if "amplitude" in blocks:
            warn_missing_signals(scans)
        return Inputs([], blocks)

    def build_network(self) -> nn.Module:
        """Return an untrained network."""
        assert self.graph_builder is not None
        mean_fc = self.graph_builder.mean_fc
        return RegionSpecificNetwork(self.config, self.n_channels, mean_fc, self.n_outputs)


def _select_blocks(
    config: DSBGMConfig, scans: Sequence[Scan], n_outputs: int, modalities: Collection[str]
) -> list[str]:
    """Return the names of the feature blocks. Reconstruction has `n_outputs` 0."""
    regional = ["amplitude"] if all(scan.runs for scan in scans) else []
    if config.has_network:
        return [config.network_block, *regional]
    if not n_outputs:
        return [*RECONSTRUCTION_BLOCKS]
    return [*PHENOTYPE_BLOCKS, *regional, *([SC_BLOCK] if "sc" in modalities else [])]


def _build_network_inputs(
    config: DSBGMConfig, graph_builder: GraphBuilder, graphs: list[Tensor], blocks: Blocks
) -> Inputs:
    fc, statistics = graphs
    centered = statistics - graph_builder.mean_statistics
    return Inputs([fc, build_node_features(blocks, config.network_block, centered)], blocks)


BACKBONES: dict[str, type[PaperBackbone | DefaultBackbone]] = {
    "paper": PaperBackbone,
    "default": DefaultBackbone,
}
