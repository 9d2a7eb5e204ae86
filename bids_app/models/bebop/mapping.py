"""The default map of one run: the probability of each connection, and its direction."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bids_app.models.bebop import dense, links
from bids_app.models.bebop.direction import DirectionNetwork
from bids_app.models.bebop.signals import PreprocessedRun


class DirectionMapper:
    """The pretrained networks and coefficients, of which each run uses those for its atlas.

    A model that was saved by an earlier release lacks the link network, and may also lack the
    dense coefficients. The direction network then takes their place, as it did in that release.
    """

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self.device = device
        self.coefficients = {
            key: tensor.cpu().numpy()
            for key, tensor in weights.items()
            if key in (dense.GATE_KEY, dense.DIRECTION_KEY)
        }
        self.direction_network = DirectionNetwork().to(device).eval()
        self.direction_network.load_state_dict(
            {key: weights[key] for key in self.direction_network.state_dict()}
        )
        self.link_network: links.LinkNetwork | None = None
        if link_weights := links.select_link_weights(weights):
            self.link_network = links.LinkNetwork().to(device).eval()
            self.link_network.load_state_dict(link_weights)

    def compute_link_and_direction(self, run: PreprocessedRun) -> tuple[Tensor, Tensor]:
        """Return the probability of a connection, and `2 P(row drives column) - 1`."""
        values, observed_mask, repetition_time = run.to_tensors(self.device)
        # The atlas decides, not the valid regions, so that a cohort's runs use the same network.
        if self.link_network and len(run.region_mask) >= links.MIN_REGIONS:
            link_logits = self.link_network(links.compute_link_features(values, observed_mask))
            direction = dense.estimate_direction(run, self.coefficients)
            return link_logits.sigmoid(), values.new_tensor(direction)

        logits = self.direction_network(values[None], observed_mask[None], repetition_time[None])
        link_probability, sparse_direction = logits[0][0].sigmoid(), (logits[1][0] / 2).tanh()
        gate = dense.compute_gate(run, self.coefficients) if self.coefficients else 0
        if gate == 0:
            return link_probability, sparse_direction
        dense_direction = values.new_tensor(dense.estimate_direction(run, self.coefficients))
        return link_probability, sparse_direction.lerp(dense_direction, gate)
