"""The paper's network on PyG's edge lists, with the weights of a dense one."""

import torch
from torch.nn import functional
from torch_geometric.utils import dense_to_sparse, scatter, softmax

from bids_app.models.matrices import matrix_to_vector


def edge_lists(fc):
    """Return the positive and the negative edges of a batch of graphs."""
    return [dense_to_sparse(edges.float())[0] for edges in (fc > 0, fc < 0)]


def attend(layer, *messages):
    """Compute `GATConv` with one softmax over the edges of all (edge_index, x) messages."""
    logits, values, targets = [], [], []
    for (target, source), x in messages:
        projected = x @ layer.weight.T
        query, key = (projected @ layer.query_key.T).T
        logits.append(query.index_select(0, target) + key.index_select(0, source))
        values.append(projected.index_select(0, source))
        targets.append(target)
    logits = functional.leaky_relu(torch.cat(logits), 0.2)
    attention = softmax(logits, torch.cat(targets), num_nodes=len(x)).split(list(map(len, targets)))
    parts = zip(attention, values, targets, strict=True)
    return sum(scatter(s[:, None] * v, t, dim_size=len(x)) for s, v, t in parts).relu()


def forward(network, positive, negative, features):
    """Return the `scores` and `edges` of a PaperNetwork, from (n_scans, n_channels, n_regions)."""
    bue, pne = network.encoder.heads.values()
    x = features.mT.flatten(0, 1)
    balanced = attend(bue.balanced[0], (positive, x))
    unbalanced = attend(bue.unbalanced[0], (negative, x))
    for to_balanced, to_unbalanced in list(zip(bue.balanced, bue.unbalanced, strict=True))[1:]:
        balanced, unbalanced = (
            attend(to_balanced, (positive, balanced), (negative, unbalanced)),
            attend(to_unbalanced, (positive, unbalanced), (negative, balanced)),
        )
    x_positive = x_negative = x
    for on_positive, on_negative in zip(pne.positive, pne.negative, strict=True):
        x_positive, x_negative = (
            attend(on_positive, (positive, x_positive)),
            attend(on_negative, (negative, x_negative)),
        )
    heads = torch.cat([balanced, unbalanced], 1), torch.cat([x_positive, x_negative], 1)
    latent = torch.cat([head @ network.encoder.fusion.T for head in heads], 1)
    latent = latent.unflatten(0, (len(features), -1))
    decoder_input = network.embedding(latent.mT)
    return {
        "scores": latent.sum(1) @ network.readout.T + network.bias.T,
        "edges": (
            matrix_to_vector(decoder_input.mT @ decoder_input) + network.decoder_bias
        ).sigmoid(),
    }
