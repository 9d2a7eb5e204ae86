"""The features that the default model adds to the paper's graph, in edge and regional blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.models.adjustment import CovariateResidualizer, sum_over_scans
from bids_app.models.graphs import concatenate_signals
from bids_app.models.log_euclidean import (
    PARTIAL_CORRELATION_SHRINKAGE,
    embed_log_euclidean,
    get_partial_correlation,
)
from bids_app.models.matrices import (
    apply_in_chunks,
    apply_to_eigenvalues,
    compute_leading_components,
    compute_partial_correlation,
    find_missing_regions,
    stack_fc,
    stack_sc_edges,
    vector_to_matrix,
)
from bids_app.models.scans import Scan, compute_participant_weights, subsample_scans
from bids_app.models.tangent import TangentSpace, embed_scans, fit_tangent_reference, is_identity

Blocks = dict[str, Tensor]
REGIONAL_BLOCKS = ("uniqueness", "amplitude")  # (n_scans, n_regions); others: (n_scans, n_edges)
SC_BLOCK = "sc"
REGIONAL_GAIN = 3  # offsets the far larger number of channels in a row of FC
CLIP_Z = 2
FACTOR_COUNT = 20  # 50 performed nearly as well
MAX_FACTOR_SCANS = 500  # the gains diverge with the sample size, and were validated up to this one


@dataclass(frozen=True)
class SoftClipScaler:
    """Z-scores features, (n_scans, n_features), and clips them softly to limit outliers.

    Covariates are regressed out before and after clipping. Each feature is then scaled by `gain`.
    """

    input_residualizer: CovariateResidualizer
    scale: Tensor
    output_residualizer: CovariateResidualizer
    gain: Tensor | float

    @classmethod
    def fit(
        cls, block: Tensor, scans: Sequence[Scan], is_edge_block: bool
    ) -> tuple["SoftClipScaler", Tensor]:
        """Return the scaler fitted to a `block` of the training `scans`, and the scaled block.

        Edges have one common scale, and a gain that follows their communality. Regions have
        individual scales, with a lower bound relative to the mean variance.
        """
        input_residualizer = CovariateResidualizer.fit(block, scans)
        block = input_residualizer(block, scans)
        weights = block.new_tensor(compute_participant_weights(scans))
        variance = sum_over_scans(weights / weights.sum(), block, torch.square)
        mean_variance = variance.mean().clamp(1e-12)
        scale = (mean_variance if is_edge_block else variance.clamp(mean_variance / 10)).sqrt()
        _soft_clip_in_place(block, scale)
        output_residualizer = CovariateResidualizer.fit(block, scans)
        block = output_residualizer(block, scans)
        gain: Tensor | float = 1.0
        if is_edge_block:
            communality = compute_communality(block[subsample_scans(scans, MAX_FACTOR_SCANS)[0]])
            gain = (communality / communality.mean().clamp(1e-12)).sqrt()
        return cls(input_residualizer, scale, output_residualizer, gain), block.mul_(gain)

    def __call__(self, block: Tensor, scans: Sequence[Scan]) -> Tensor:
        """Return `block` scaled to a standard deviation of the order of 1."""
        block = self.input_residualizer(block, scans)
        _soft_clip_in_place(block, self.scale)
        return self.output_residualizer(block, scans).mul_(self.gain)


@dataclass(frozen=True)
class FeatureExtractor:
    """Computes feature blocks that are centered, scaled and adjusted for covariates.

    - `tangent-<shrinkage>`: tangent-space FC at `reference`.
    - `logarithm-<shrinkage>`: the same at the identity, which all folds share.
    - `precision`: partial correlation, which all folds share too.
    - `sc`: the square root of measured SC.
    - `amplitude`: the log of a region's standard deviation, relative to the median region.

    Only models saved in earlier formats have these:

    - `partial`: partial correlation, with missing regions imputed from `reference`.
    - `uniqueness`: the log fraction of a region's variance that other regions do not explain.
    """

    reference: Tensor
    scalers: dict[str, SoftClipScaler]

    @classmethod
    def fit(
        cls, scans: Sequence[Scan], block_names: Sequence[str], device: torch.device
    ) -> tuple["FeatureExtractor", Blocks]:
        """Return the fitted extractor and the blocks of the training `scans`."""
        extractor, blocks = cls(fit_tangent_reference(scans, device), {}), {}
        for name in block_names:
            extractor.scalers[name], blocks[name] = SoftClipScaler.fit(
                extractor._compute_block(name, scans), scans, name not in REGIONAL_BLOCKS
            )
        return extractor, blocks

    def __call__(self, scans: Sequence[Scan]) -> Blocks:
        """Return the blocks of `scans`."""
        return {
            name: scaler(self._compute_block(name, scans), scans)
            for name, scaler in self.scalers.items()
        }

    def _compute_block(self, name: str, scans: Sequence[Scan]) -> Tensor:
        device = self.reference.device
        match name.split("-"):
            case ["tangent", shrinkage]:
                return embed_scans(scans, self.reference, float(shrinkage))
            case ["logarithm", shrinkage]:
                return embed_log_euclidean(scans, float(shrinkage), device)
            case ["precision"]:
                return get_partial_correlation(scans, device)
            case ["partial"] if is_identity(self.reference):
                return get_partial_correlation(scans, device)
            case ["partial"]:
                return apply_in_chunks(self._compute_partial_correlation, stack_fc(scans, device))
            case ["sc"]:
                return stack_sc_edges(scans, device).clamp(0).sqrt()
            case ["amplitude"]:
                block = self.reference.new_tensor(np.stack(list(map(_compute_amplitude, scans))))
            case _:
                precision = apply_in_chunks(self._compute_precision, stack_fc(scans, device))
                block = -precision.diagonal(dim1=1, dim2=2).log()
        return block.masked_fill(find_missing_regions(stack_fc(scans, device)), torch.nan)

    def _compute_partial_correlation(self, fc: Tensor) -> Tensor:
        return compute_partial_correlation(self._compute_precision(fc))

    def _compute_precision(self, fc: Tensor) -> Tensor:
        shrinkage = PARTIAL_CORRELATION_SHRINKAGE
        shrunk = TangentSpace(self.reference, shrinkage).impute(fc)
        return apply_to_eigenvalues(shrunk, lambda eigenvalues: 1 / eigenvalues.clamp(shrinkage))


def build_node_features(blocks: Blocks, edge_block: str, statistics: Tensor) -> Tensor:
    """Return the rows of `edge_block`, then regional features: (n_scans, n_channels, n_regions)."""
    regional_blocks = (blocks[name][:, None] for name in REGIONAL_BLOCKS if name in blocks)
    regional = torch.cat([statistics, *regional_blocks], 1)
    return torch.cat([vector_to_matrix(blocks[edge_block]), REGIONAL_GAIN * regional], 1)


def compute_communality(block: Tensor) -> Tensor:
    """Return the fraction of each centered feature's variance that the leading components explain.

    Individual differences affect many edges jointly, so an edge with low communality is noisier.
    """
    components = compute_leading_components(block, FACTOR_COUNT)
    total = sum_over_scans(block.new_ones(len(block)), block, torch.square)
    return (components.T @ block).square().sum(0) / total.clamp(1e-12)


def _soft_clip_in_place(block: Tensor, scale: Tensor) -> None:
    """Replace `block` by `z / (1 + |z| / CLIP_Z)`, where z is `block / scale`."""
    for chunk in block.split(compute_batch_size(block.shape[1], block.device)):
        chunk.div_(chunk.abs().div_(CLIP_Z).add_(scale))


def _compute_amplitude(scan: Scan) -> np.ndarray:
    if not scan.runs:
        return np.full(len(scan.fc), np.nan)
    amplitude = np.log(concatenate_signals(scan.runs).std(1))
    return amplitude - np.nanmedian(amplitude)
