"""Ensembles of networks with one architecture, vectorized over their members."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bids_app.device import compute_batch_size

Outputs = dict[str, Tensor]


class Ensemble(nn.Module):
    """Networks whose parameters are stacked on a first axis of length n_members."""

    def __init__(self, networks: Sequence[nn.Module]):
        super().__init__()
        self.template = networks[:1]  # in a list, so that its parameters are not registered
        states = [network.state_dict() for network in networks]
        self.names = list(states[0])
        self.stacks = nn.ParameterList(
            torch.stack([state[name] for state in states]) for name in self.names
        )

    @property
    def weights(self) -> dict[str, Tensor]:
        """The network's parameters by name, each of shape (n_members, ...)."""
        return dict(zip(self.names, self.stacks, strict=True))

    def forward(self, *inputs: Tensor) -> Outputs:
        """Run each member on its own batch. Inputs and outputs are (n_members, n_scans, ...)."""
        return run_members(self.template[0].train(self.training), self.weights, *inputs)


def run_members(network: nn.Module, weights: dict[str, Tensor], *inputs: Tensor) -> Outputs:
    """Run `network` with each member's `weights` on that member's `inputs`."""

    def run_member(member_weights: dict[str, Tensor], *member_inputs: Tensor) -> Outputs:
        return functional_call(network, member_weights, member_inputs)

    return torch.vmap(run_member, randomness="different")(weights, *inputs)


def compute_mean_output(
    build_network: Callable[[], nn.Module],
    weights: dict[str, Tensor],
    inputs: Sequence[Tensor],
    output_name: str,
) -> Tensor:
    """Average one output over the members. `inputs` are (n_scans, ...), and the first is FC."""
    with torch.random.fork_rng([]):
        network = build_network().eval()
    if mismatched := sorted(weights.keys() ^ network.state_dict().keys()):
        raise ValueError(f"weights do not match the network's parameters: {mismatched}.")
    n_members = len(next(iter(weights.values())))
    size = compute_batch_size(n_members * inputs[0][0].numel(), inputs[0].device)
    chunks = (tensor.expand(n_members, *tensor.shape).split(size, 1) for tensor in inputs)
    outputs = (run_members(network, weights, *batch) for batch in zip(*chunks, strict=True))
    return torch.cat([output[output_name].mean(0) for output in outputs])
