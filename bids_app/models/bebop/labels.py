"""The paper's similarity labels for pairs of signals, from Jensen-Shannon clustering."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist


def compute_jensen_shannon(signals: np.ndarray) -> np.ndarray:
    """Return the distances between `signals`, (n_regions, n_samples), in the order of `pdist`.

    Each signal is shifted to a minimum of 0, and treated as a distribution over time.
    """
    return pdist(signals - signals.min(axis=1, keepdims=True) + 1e-6, "jensenshannon")


def label_pairs(
    signals: np.ndarray, n_pairs: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return region indices, (2 * n_pairs, 2), and whether each pair is similar.

    Average linkage forms sqrt(n_regions) clusters. The `n_pairs` closest pairs within a cluster are
    similar, and as many random pairs from different clusters are dissimilar.
    """
    distances = compute_jensen_shannon(signals)
    clusters = fcluster(linkage(distances, "average"), round(len(signals) ** 0.5), "maxclust")
    pairs = np.stack(np.triu_indices(len(signals), 1), axis=1)
    same_cluster = clusters[pairs[:, 0]] == clusters[pairs[:, 1]]
    n_pairs = min(n_pairs, same_cluster.sum(), (~same_cluster).sum())
    similar = np.argsort(np.where(same_cluster, distances, np.inf))[:n_pairs]
    dissimilar = rng.choice(np.flatnonzero(~same_cluster), n_pairs, replace=False)
    selected = pairs[np.concatenate([similar, dissimilar])]
    return rng.permuted(selected, axis=1), np.arange(2 * n_pairs) < n_pairs
