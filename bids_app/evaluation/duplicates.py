"""Near-duplicate scans, found by a locality-sensitive hash of their FC.

A scan's signature is the SimHash (Charikar, 2002) of its FC minus the cohort's mean. The fraction
of bits in which two signatures differ estimates the angle between those residuals, over pi. A
pair is a near-duplicate if that distance is small relative to each scan's distance from its other
neighbors, so a site or class effect common to a subgroup does not flag its members.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import binom

MAX_EDGES = 2048  # a random sample of this size gives a correlation to within about 0.02
MIN_EDGES = 10  # with fewer, the signatures of unrelated scans collide
SIGNATURE_BITS = 1024
MAX_DISTANCE_RATIO = 0.45  # see docs/group-inputs.md for the ratios of real cohorts
MAX_NEIGHBOR_RANK = 10  # so up to 10 inexact copies of one scan are found
FALSE_POSITIVE_RATE = 0.001  # per cohort; lowers the ratio for atlases with few regions
IDENTIFICATION_ALPHA = 0.001
CHUNK_SIZE = 512  # rows of the distance matrix held at once


@dataclass(frozen=True)
class SignatureIndex:
    """The signatures of a cohort's scans. Holds no individual's FC.

    Attributes
    ----------
    mean_edges : (edges,) ndarray
        The cohort's mean of each sampled edge.
    signatures : (scans, SIGNATURE_BITS / 8) ndarray of uint8
    radii : (scans,) ndarray
        The distance within which another scan is a near-duplicate of each.
    """

    mean_edges: np.ndarray
    signatures: np.ndarray
    radii: np.ndarray


def build_signature_index(matrices: Sequence[np.ndarray]) -> SignatureIndex:
    """Index one or more FC matrices, which are NaN where missing.

    Parameters
    ----------
    matrices : sequence of ndarray of shape (regions, regions)

    Returns
    -------
    SignatureIndex
    """
    edges = _sample_edges(matrices)
    mean_edges = np.nansum(edges, axis=0) / np.isfinite(edges).sum(axis=0).clip(1)
    signatures = _compute_signatures(edges, mean_edges)
    scan_count, edge_count = edges.shape
    if edge_count < MIN_EDGES:
        return SignatureIndex(mean_edges, signatures, np.full(scan_count, -np.inf))
    rank = min(max(scan_count // 4, 2), MAX_NEIGHBOR_RANK, scan_count - 1)
    neighbor_distances = [
        np.partition(distances, rank, axis=1)[:, rank].copy()
        for distances in _iterate_distances(signatures, signatures)
    ]
    # In d dimensions, the nearest neighbor lies within `ratio` times the distance of the k-th with
    # a probability of about k * ratio**d. Edges are correlated, so d is taken as half their count.
    pair_rate = FALSE_POSITIVE_RATE / (scan_count * MAX_NEIGHBOR_RANK)
    ratio = min(MAX_DISTANCE_RATIO, pair_rate ** (2 / edge_count))
    return SignatureIndex(mean_edges, signatures, ratio * np.concatenate(neighbor_distances))


def find_duplicate_pairs(index: SignatureIndex) -> np.ndarray:
    """Return the row numbers of each pair of near-duplicates in `index`, as (pairs, 2)."""
    chunks = _iterate_distances(index.signatures, index.signatures)
    pairs = []
    for offset, distances in zip(range(0, len(index.radii), CHUNK_SIZE), chunks, strict=True):
        radii = np.minimum(index.radii[offset : offset + CHUNK_SIZE, None], index.radii)
        pairs.append(np.argwhere(np.triu(distances <= radii, offset + 1)) + np.array([offset, 0]))
    return np.concatenate(pairs)


def match_scans(
    index: SignatureIndex, matrices: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest row of `index` to each FC matrix, and whether it is a near-duplicate.

    Parameters
    ----------
    index : SignatureIndex
    matrices : sequence of ndarray of shape (regions, regions)
        On the regions of `index`.

    Returns
    -------
    nearest_rows : ndarray of int, of shape (matrices,)
    duplicate_mask : ndarray of bool, of shape (matrices,)
    """
    signatures = _compute_signatures(_sample_edges(matrices), index.mean_edges)
    chunks = [
        (distances.argmin(axis=1), distances.min(axis=1))
        for distances in _iterate_distances(signatures, index.signatures)
    ]
    nearest_rows, distances = map(np.concatenate, zip(*chunks, strict=True))
    return nearest_rows, distances <= index.radii[nearest_rows]


def are_same_participants(ids: pd.Series, nearest_ids: pd.Series, training_ids: pd.Series) -> bool:
    """Test whether the IDs common to two cohorts denote the same participants.

    FC identifies individuals (Finn et al., 2015), so the nearest training scan of a returning
    participant often has the same ID. If IDs only coincide, the probability of this is that
    ID's fraction of the training scans.

    Parameters
    ----------
    ids, nearest_ids : Series
        The participant ID of each new scan, and of the training scan nearest to it.
    training_ids : Series
        The participant ID of each training scan.
    """
    null_probabilities = ids.map(training_ids.value_counts(normalize=True))
    tested_mask = null_probabilities.notna() & ~ids.duplicated()
    if not tested_mask.any():
        return False
    hit_count = (ids == nearest_ids)[tested_mask].sum()
    p = binom.sf(hit_count - 1, tested_mask.sum(), null_probabilities[tested_mask].mean())
    return bool(p < IDENTIFICATION_ALPHA)


def _sample_edges(matrices: Sequence[np.ndarray]) -> np.ndarray:
    rows, columns = np.triu_indices(len(matrices[0]), 1)
    # Signatures are saved, and only RandomState's stream is fixed across NumPy releases.
    sample = np.random.RandomState(0).permutation(len(rows))[:MAX_EDGES]
    rows, columns = rows[sample], columns[sample]
    return np.array([matrix[rows, columns] for matrix in matrices], np.float32)


def _compute_signatures(edges: np.ndarray, mean_edges: np.ndarray) -> np.ndarray:
    """Hash the residual of (scans, edges), without its mean, which is the global signal's."""
    residuals = np.ma.masked_invalid(edges - mean_edges.astype(np.float32))
    residuals -= residuals.mean(axis=1, keepdims=True, dtype=np.float32)
    projection = np.random.RandomState(0).standard_normal((edges.shape[1], SIGNATURE_BITS))
    return np.packbits(residuals.filled(0) @ projection.astype(np.float32) > 0, axis=1)


def _iterate_distances(queries: np.ndarray, references: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the Hamming distances of CHUNK_SIZE `queries` at a time from all `references`."""
    query_signs, reference_signs = (
        np.unpackbits(signatures, axis=1) * np.float32(2) - 1
        for signatures in (queries, references)
    )
    for offset in range(0, len(queries), CHUNK_SIZE):
        yield (SIGNATURE_BITS - query_signs[offset : offset + CHUNK_SIZE] @ reference_signs.T) / 2
