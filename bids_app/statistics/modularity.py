"""Modules of a signed weighted graph, by the Louvain method (Blondel et al., 2008)."""

import numpy as np
from numba import njit

RESTART_COUNT = 3  # node orders tried; the partition with the highest modularity is kept
MIN_GAIN = 1e-10


def find_modules(weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Maximize the signed modularity Q* of Rubinov and Sporns (2011).

    Parameters
    ----------
    weights : ndarray of shape (regions, regions)
        Symmetric and finite, with a zero diagonal. Without negative weights, Q* is Newman's Q.

    Returns
    -------
    modules : ndarray of shape (regions,)
        Module indices from 0. The result is deterministic.
    modularity : float
    """
    positive, negative = np.maximum(weights, 0), np.maximum(-weights, 0)
    matrix = np.zeros(weights.shape)
    for part, divisor in ((positive, positive.sum()), (negative, -np.abs(weights).sum())):
        strength = part.sum(axis=0)
        if strength.any():
            matrix += (part - np.outer(strength, strength / strength.sum())) / divisor
    rng = np.random.default_rng(0)
    partitions = (_run_louvain(matrix, rng.permutation(len(matrix))) for _ in range(RESTART_COUNT))
    return max(partitions, key=lambda partition: partition[1])


def _run_louvain(matrix: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, float]:
    """Alternate between moving nodes, first in `order`, and merging each module into one node."""
    modules = np.arange(len(matrix))
    while True:
        labels, module_weights = np.arange(len(matrix)), matrix.copy()
        sizes = np.ones(len(matrix), np.int64)
        _move_nodes(matrix, order, labels, module_weights, sizes)
        if sizes.all():
            return modules, np.trace(matrix)
        membership = labels[:, None] == np.flatnonzero(sizes)
        matrix, modules = module_weights[sizes > 0] @ membership, membership.argmax(axis=1)[modules]
        order = np.arange(len(matrix))


@njit(cache=True, nogil=True)
def _move_nodes(
    matrix: np.ndarray,
    order: np.ndarray,
    modules: np.ndarray,
    module_weights: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Move single nodes to the module of greatest gain until no move raises the modularity.

    Updates `modules`, `sizes`, and `module_weights[module, node]`: the sum of `matrix` over the
    module's nodes.
    """
    has_moved = True
    while has_moved:
        has_moved = False
        for node in order:
            current = best = modules[node]
            best_weight = module_weights[current, node] - matrix[node, node] + MIN_GAIN
            for module in range(len(matrix)):
                if (
                    sizes[module]
                    and module != current
                    and module_weights[module, node] > best_weight
                ):
                    best, best_weight = module, module_weights[module, node]
            if best != current:
                for other in range(len(matrix)):
                    module_weights[current, other] -= matrix[node, other]
                    module_weights[best, other] += matrix[node, other]
                sizes[current] -= 1
                sizes[best] += 1
                modules[node], has_moved = best, True
