"""Shortest-path measures of binary undirected graphs, by breadth-first search on bit sets.

The kernels use scalar loops only: array expressions would triple numba's compilation time.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.cpython.unsafe import numbers

trailing_zeros: Any = numbers.trailing_zeros  # an intrinsic, whose signature mypy misreads

WORD_BITS = 64
# Indices in inner loops are unsigned, which skips numba's wraparound checks.
ZERO, ONE, WORD_SHIFT, BIT_MASK = np.array([0, 1, 6, WORD_BITS - 1], np.uint64)


def pack_adjacency(adjacency: np.ndarray) -> np.ndarray:
    """Return each node's neighbors as a bit set, of shape (nodes, words)."""
    row_count, node_count = adjacency.shape
    padded = np.zeros((row_count, node_count + -node_count % WORD_BITS), bool)
    padded[:, :node_count] = adjacency
    return np.packbits(padded, axis=1, bitorder="little").view(np.uint64)


def count_distances(neighbors: np.ndarray, subgraphs: np.ndarray) -> np.ndarray:
    """Count the ordered node pairs at each distance within induced subgraphs.

    `subgraphs` has a bit set for each. Column d - 1 of the result is for distance d.
    """
    counts = np.zeros((len(neighbors), len(subgraphs)), np.int64).T
    node_lists = np.empty((2, len(neighbors)), np.uint64)
    bit_sets = np.empty((2, neighbors.shape[1]), np.uint64)
    return counts[:, : _count_distances(neighbors, subgraphs, counts, *node_lists, *bit_sets)]


def compute_betweenness(neighbors: np.ndarray) -> np.ndarray:
    """Return each node's betweenness over ordered pairs, by Brandes' (2001) algorithm."""
    node_count = len(neighbors)
    betweenness, path_counts, dependencies = np.zeros((3, node_count))
    queue, successor_ends = np.zeros((2, node_count + 1), np.uint64)
    successors = np.empty(node_count**2 // 2, np.uint32)
    bit_sets = np.empty((2, neighbors.shape[1]), np.uint64)
    _accumulate_betweenness(
        neighbors,
        betweenness,
        path_counts,
        dependencies,
        queue,
        successors,
        successor_ends,
        *bit_sets,
    )
    return betweenness


@njit(cache=True, nogil=True, error_model="numpy")
def _count_distances(
    neighbors: np.ndarray,
    subgraphs: np.ndarray,
    counts: np.ndarray,
    members: np.ndarray,
    unvisited: np.ndarray,
    frontier: np.ndarray,
    reached: np.ndarray,
) -> int:
    """Fill `counts`, and return the number of columns used. Later arguments are work arrays."""
    word_count, column_count = len(frontier), 1
    for row in range(len(subgraphs)):
        member_count = _list_nodes(subgraphs[row], members)
        for member in range(member_count):
            source = members[member]
            for word in range(word_count):
                reached[word] = neighbors[source, word] & subgraphs[row, word]
                frontier[word] = subgraphs[row, word] & ~reached[word]
            frontier[source >> WORD_SHIFT] ^= ONE << (source & BIT_MASK)
            unvisited_count = _list_nodes(frontier, unvisited)
            reached_count, column = member_count - 1 - unvisited_count, 0
            counts[row, column] += reached_count
            while reached_count and unvisited_count:
                for word in range(word_count):
                    frontier[word], reached[word] = reached[word], ZERO
                remaining_count = 0
                for index in range(unvisited_count):
                    node, shared = unvisited[index], ZERO
                    for word in range(word_count):
                        shared |= neighbors[node, word] & frontier[word]
                    reached[node >> WORD_SHIFT] |= np.uint64(shared != ZERO) << (node & BIT_MASK)
                    unvisited[np.uint64(remaining_count)] = node
                    remaining_count += shared == ZERO
                reached_count, unvisited_count = unvisited_count - remaining_count, remaining_count
                column += 1
                counts[row, column] += reached_count
                column_count += column == column_count
    return column_count


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _accumulate_betweenness(
    neighbors: np.ndarray,
    betweenness: np.ndarray,
    path_counts: np.ndarray,
    dependencies: np.ndarray,
    queue: np.ndarray,
    successors: np.ndarray,
    successor_ends: np.ndarray,
    unvisited: np.ndarray,
    reached: np.ndarray,
) -> None:
    """Add each source's dependencies to `betweenness`. The later arguments are work arrays."""
    node_count, word_count = neighbors.shape
    for source in range(node_count):
        for node in range(node_count):
            path_counts[node] = node == source
        for word in range(word_count):
            unvisited[word], reached[word] = ~ZERO, ZERO
        reached[source // WORD_BITS] = ONE << np.uint64(source % WORD_BITS)
        start, stop, successor_count = 0, _list_nodes(reached, queue), ZERO
        while start < stop:
            for word in range(word_count):
                unvisited[word], reached[word] = unvisited[word] ^ reached[word], ZERO
            searched_word_count = word_count * (stop < node_count)
            for position in range(start, stop):
                parent = queue[position]
                path_count = path_counts[parent]
                for word in range(searched_word_count):
                    bits = neighbors[parent, word] & unvisited[word]
                    reached[word] |= bits
                    while bits:
                        successor = np.uint64(WORD_BITS * word) + trailing_zeros(bits)
                        bits &= bits - ONE
                        path_counts[successor] += path_count
                        successors[successor_count] = successor
                        successor_count += ONE
                successor_ends[position + 1] = successor_count
            start, stop = stop, stop + _list_nodes(reached, queue[stop:])

        for position in range(stop - 1, 0, -1):
            parent, total = queue[position], 0.0
            for index in range(successor_ends[position], successor_ends[position + 1]):
                total += dependencies[successors[index]]
            betweenness[parent] += path_counts[parent] * total
            dependencies[parent] = 1 / path_counts[parent] + total


@njit(cache=True)
def _list_nodes(bit_set: np.ndarray, nodes: np.ndarray) -> int:
    """Write the indices of the set bits to `nodes`, and return their count."""
    count = 0
    for word in range(len(bit_set)):
        bits = bit_set[word]
        while bits:
            nodes[count] = WORD_BITS * word + np.int64(trailing_zeros(bits))
            bits &= bits - ONE
            count += 1
    return count
