"""A reference implementation of the paper's similarity block, one pair at a time."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def attend(layer, query, memory, token_mask):
    heads = scaled_dot_product_attention(
        (query @ layer.query + layer.query_bias)[None],
        (memory @ layer.key)[None],
        (memory @ layer.value)[None],
        attn_mask=None if token_mask is None else token_mask[None],
    )
    return heads[0].transpose(0, 1).flatten(1) @ layer.output.mT.flatten(0, 1)


def compute_distances(network, first, second, token_mask=None):
    """Return D[first, second] and D[second, first], over the `token_mask` tokens."""
    a, b = network.encode(torch.stack([first, second]))
    differences = torch.stack(
        [
            attend(network.attention, query, memory, token_mask)
            - attend(network.attention, memory, memory, token_mask)
            for query, memory in ((a, b), (b, a))
        ]
    )
    return (
        (differences if token_mask is None else differences[:, token_mask])
        .square()
        .sum(-1)
        .mean(-1)
        .sqrt()
    )


def distance_matrix(network, signals, token_mask=None):
    matrix = torch.zeros(len(signals), len(signals))
    for a, b in torch.triu_indices(len(signals), len(signals), 1).T.tolist():
        matrix[a, b], matrix[b, a] = compute_distances(network, signals[a], signals[b], token_mask)
    return matrix
