"""The neural baselines as estimators, with the training procedure of DSBGM."""

import torch
from torch import Tensor, nn

from bids_app.models.baselines.unsigned import UnsignedEstimator
from bids_app.models.ensemble import Outputs, compute_mean_output
from bids_app.models.ensemble_training import TRAINING_CONFIGS, TrainingTask, train_ensembles
from bids_app.models.estimator import Task
from bids_app.models.graphs import GraphBuilder
from bids_app.models.losses import (
    PERTURBATION,
    add_perturbation,
    build_phenotype_loss,
    compute_edge_loss,
)
from bids_app.models.matrices import matrix_to_vector
from bids_app.models.scans import Scan
from bids_app.models.validation import RandomState, check_choice, resolve_seed

ARCHITECTURE_NAMES = ("diffpool", "sagpool", "braincheby", "brainnetcnn", "vgae")
DECODER_LOSS_WEIGHT = 0.5  # as in DSBGM


class NeuralBaseline(UnsignedEstimator):
    """A graph neural network on unsigned FC.

    Parameters
    ----------
    task : {"classification", "regression", "reconstruction"}, default="classification"
        Predict class labels, a continuous value, or SC. Only "vgae" supports reconstruction.
    architecture : {"diffpool", "sagpool", "braincheby", "brainnetcnn", "vgae"}
        The network; "brainnetcnn" by default.
    polarity : {"absolute", "positive"}, default="absolute"
        Use the absolute value or the positive part of FC.
    preset : {"default", "paper"}, default="default"
        The DSBGM preset whose ensemble, schedule and calibration are used. Node features are five
        quantiles, and with "default" also the region's row of FC.
    device : {"cpu", "cuda", "auto"}, default="cpu"
        The torch device.
    random_state : int, RandomState or None, default=0
        Controls the initial weights, the inner folds, the mini-batches and dropout.

    Examples
    --------
    >>> import numpy as np
    >>> fc = [np.corrcoef(scan) for scan in np.random.default_rng(0).normal(size=(8, 6, 50))]
    >>> NeuralBaseline().fit(fc[:6], [0, 1] * 3).predict_proba(fc[6:]).shape
    (2, 2)
    """

    algorithm_version = 2

    def __init__(
        self,
        task: Task = "classification",
        *,
        architecture: str = "brainnetcnn",
        polarity: str = "absolute",
        preset: str = "default",
        device: str = "cpu",
        random_state: RandomState = 0,
    ):
        super().__init__(task, polarity=polarity, device=device, random_state=random_state)
        self.architecture = architecture
        self.preset = preset

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice(self.architecture, "architecture", ARCHITECTURE_NAMES)
        check_choice(self.preset, "preset", TRAINING_CONFIGS)
        if self.task == "reconstruction":
            check_choice(self.architecture, "With task='reconstruction', architecture", ("vgae",))

    def _fit(self, scans: list[Scan], targets: Tensor | None) -> None:
        self.graph_builder_, (fc, statistics) = GraphBuilder.fit(scans, self._device)
        self.fc_std_ = (fc - self.graph_builder_.mean_fc).std().clamp(1e-8)
        inputs = self._build_inputs(fc, statistics)
        n_outputs = 1 if targets is None else targets.shape[1]
        self.layer_sizes_ = [inputs[1].shape[2], self.n_regions_, n_outputs]
        self.network_options_ = {"has_embedding": True} if self.architecture == "vgae" else {}
        edges = self._fit_decoder_targets(scans, inputs[0])
        phenotype_loss = build_phenotype_loss(targets, scans, balanced=self.preset != "paper")

        def compute_loss(outputs: Outputs, indices: Tensor) -> Tensor:
            edge_loss = 0 if edges is None else compute_edge_loss(outputs["edges"], edges[indices])
            auxiliary_loss = DECODER_LOSS_WEIGHT * edge_loss + outputs.get("penalty", 0)
            return phenotype_loss(outputs["scores"], indices) + auxiliary_loss

        config, seed = TRAINING_CONFIGS[self.preset], resolve_seed(self.random_state)
        task = TrainingTask(self._build_network, inputs, compute_loss, scans, targets, config, seed)
        (result,) = train_ensembles(task)  # not with other folds, because of dropout
        self.weights_, self.history_ = result.weights, result.history
        if targets is not None and self.preset != "paper":
            held_out = result.validation_scores[result.validation_indices.argsort()]
            self._calibrate(held_out, targets, scans)

    def _fit_decoder_targets(self, scans: list[Scan], graph: Tensor) -> Tensor | None:
        """Return the target of VGAE's decoder: SC, or the input `graph` if no scan has SC."""
        if self.architecture != "vgae":
            return None
        if all(scan.sc is None for scan in scans):
            return matrix_to_vector(graph)
        return add_perturbation(self._fit_sc_scaler(scans, logarithmic=self.preset != "paper"))

    def _compute_scores(self, scans: list[Scan]) -> Tensor:
        return self._run_network(scans, "scores")

    def _predict_edges(self, scans: list[Scan]) -> Tensor:
        return self._run_network(scans, "edges") - PERTURBATION

    def _run_network(self, scans: list[Scan], output_name: str) -> Tensor:
        inputs = self._build_inputs(*self.graph_builder_(scans))
        return compute_mean_output(self._build_network, self.weights_, inputs, output_name)

    def _build_inputs(self, fc: Tensor, statistics: Tensor) -> list[Tensor]:
        features = (statistics - self.graph_builder_.mean_statistics).mT
        if self.preset != "paper" or self.architecture == "brainnetcnn":
            features = torch.cat([(fc - self.graph_builder_.mean_fc) / self.fc_std_, features], 2)
        return [fc.clamp(0), features]  # covariate regression can make an edge negative

    def _build_network(self) -> nn.Module:
        from bids_app.models.baselines.networks import ARCHITECTURES  # PyG is slow to import

        return ARCHITECTURES[self.architecture](*self.layer_sizes_, **self.network_options_)
