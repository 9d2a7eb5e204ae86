"""FC in the tangent space at the identity matrix, where each scan is decomposed only once.

These features depend on no other scan, so all folds and models of a process share them through a
cache. One eigendecomposition gives the logarithm at every shrinkage and the partial correlation.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.models.matrices import compute_partial_correlation, matrix_to_vector, stack_fc
from bids_app.models.scans import Scan

# Weights of the identity. A short scan, or FC that is not positive definite, needs a large one.
SHRINKAGES = (0.01, 0.15, 0.5, 0.8)
PARTIAL_CORRELATION_SHRINKAGE = 0.1
MAX_CACHE_BYTES = 2**31  # 2,400 scans of 419 regions
CACHE_DTYPE = torch.float16  # its rounding error is far below the sampling error of FC

_cache: dict[bytes, Tensor] = {}  # by the hash of FC; values are (len(SHRINKAGES) + 1, n_edges)


def embed_log_euclidean(scans: Sequence[Scan], shrinkage: float, device: torch.device) -> Tensor:
    """Return the matrix logarithm of shrunk FC, (n_scans, n_edges), with NaN where missing."""
    return _stack_features(scans, SHRINKAGES.index(shrinkage), device)


def get_partial_correlation(scans: Sequence[Scan], device: torch.device) -> Tensor:
    """Return the partial correlation of shrunk FC, (n_scans, n_edges), with NaN where missing."""
    return _stack_features(scans, len(SHRINKAGES), device)


def _stack_features(scans: Sequence[Scan], feature_index: int, device: torch.device) -> Tensor:
    keys = [_hash_matrix(scan.fc) for scan in scans]
    features = {key: _cache[key] for key in keys if key in _cache}
    uncached = [(key, scan) for key, scan in zip(keys, scans, strict=True) if key not in features]
    chunk_size = compute_batch_size(scans[0].fc.size, device)
    for start in range(0, len(uncached), chunk_size):
        chunk_keys, chunk = zip(*uncached[start : start + chunk_size], strict=True)
        features |= zip(chunk_keys, _compute_features(stack_fc(chunk, device)).cpu(), strict=True)
    if uncached:
        _update_cache(features)
    return torch.stack([features[key][feature_index] for key in keys]).to(device, torch.float32)


def _update_cache(features: dict[bytes, Tensor]) -> None:
    """Add `features`, and evict the oldest entries above `MAX_CACHE_BYTES`."""
    _cache.update(features)
    excess_bytes = sum(tensor.nbytes for tensor in _cache.values()) - MAX_CACHE_BYTES
    while excess_bytes > 0:
        excess_bytes -= _cache.pop(next(iter(_cache))).nbytes


def _hash_matrix(matrix: np.ndarray) -> bytes:
    values = np.ascontiguousarray(matrix, np.float32)
    return hashlib.sha1(values.data, usedforsecurity=False).digest()


def _compute_features(fc: Tensor) -> Tensor:
    """Return (n_scans, len(SHRINKAGES) + 1, n_edges). A missing region is marginalized out."""
    eigenvalues, eigenvectors = torch.linalg.eigh(fc.nan_to_num())

    def shrink(shrinkage: float) -> Tensor:
        return (1 - shrinkage) * eigenvalues.clamp(0) + shrinkage

    def compose(spectrum: Tensor) -> Tensor:
        return (eigenvectors * spectrum[:, None]) @ eigenvectors.mT

    features = [matrix_to_vector(compose(shrink(shrinkage).log())) for shrinkage in SHRINKAGES]
    features.append(compute_partial_correlation(compose(1 / shrink(PARTIAL_CORRELATION_SHRINKAGE))))
    missing_mask = matrix_to_vector(fc).isnan()[:, None]
    return torch.stack(features, 1).masked_fill_(missing_mask, torch.nan).to(CACHE_DTYPE)
