"""DSBGM: prediction of a phenotype and of SC from signed FC."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.models.adjustment import compute_participant_mean
from bids_app.models.dsbgm.backbones import BACKBONES, DefaultBackbone, Inputs, PaperBackbone
from bids_app.models.dsbgm.config import MODALITIES, LossWeights, build_config, sample_loss_weights
from bids_app.models.dsbgm.features import REGIONAL_BLOCKS, SC_BLOCK
from bids_app.models.ensemble import Outputs, compute_mean_output
from bids_app.models.ensemble_training import (
    TRAINING_CONFIGS,
    PreparedFit,
    TrainingResult,
    TrainingTask,
)
from bids_app.models.estimator import ConnectomeEstimator, Task
from bids_app.models.losses import build_phenotype_loss, compute_edge_loss
from bids_app.models.scans import Scan
from bids_app.models.validation import RandomState, ScanData, check_choice, resolve_seed


class DSBGM(ConnectomeEstimator):
    """Deep signed brain graph mining: prediction of a phenotype or of SC from signed FC.

    A network has the reconstruction of SC as an auxiliary task, if training scans have SC.

    Parameters
    ----------
    task : {"classification", "regression", "reconstruction"}, default="classification"
        Predict class labels, a continuous value, or SC.
    preset : {"default", "paper"}, default="default"
        Ridge regressions on tangent-space features, or the published graph attention network.
    without : tuple of {"bue", "pne", "reconstruction", "graph", "linear"}, default=()
        Components to ablate: an encoder head, the SC loss, the network, or the ridge regressions.
        In the default preset, any but "graph" selects its region-specific network.
    modalities : {("fc",), ("fc", "sc")}, default=("fc",)
        The predictors of a phenotype. "sc" requires the ridge regressions; a scan without SC is
        predicted from its FC.
    loss_weights : tuple of 2 floats, default=(0.5, 1.0)
        Weights of the reconstruction loss and of the phenotype loss.
    tune : int, default=0
        Number of loss weight pairs, of the paper's 12, to compare on the inner folds.
    device : {"cpu", "cuda", "auto"}, default="cpu"
        The torch device.
    random_state : int, RandomState or None, default=0
        Controls the initial weights, the inner folds and the mini-batches.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Class labels, in classification.
    n_regions_ : int
        Number of regions seen in `fit`.
    history_ : list of dict
        The training and validation loss of each epoch of a network.
    search_ : list of dict
        The loss weights `eta1` and `eta2` and the validation loss of each tuning trial.
    loss_weights_ : tuple of 2 floats, or None
        The selected loss weights; None without a network.

    Examples
    --------
    >>> import numpy as np
    >>> signals = np.random.default_rng(0).normal(size=(20, 6, 100))
    >>> signals[10:, 0] += 2 * signals[10:, 1]
    >>> fc = np.array([np.corrcoef(scan) for scan in signals])
    >>> y = np.repeat(["control", "patient"], 10)
    >>> model = DSBGM("classification").fit(fc[::2], y[::2])
    >>> model.score(fc[1::2], y[1::2])
    1.0
    >>> model.saliency(fc[1::2]).shape
    (10, 2, 6)
    """

    algorithm_version = 3

    def __init__(
        self,
        task: Task = "classification",
        *,
        preset: str = "default",
        without: tuple[str, ...] = (),
        modalities: tuple[str, ...] = ("fc",),
        loss_weights: LossWeights = (0.5, 1.0),
        tune: int = 0,
        device: str = "cpu",
        random_state: RandomState = 0,
    ):
        super().__init__(task, device=device, random_state=random_state)
        self.preset = preset
        self.without = without
        self.modalities = modalities
        self.loss_weights = loss_weights
        self.tune = tune

    def predict_scores(self, X: ScanData) -> np.ndarray:
        """Predict logits, (n_scans, n_classes), or a continuous value, (n_scans, 1)."""
        return self.saliency(X).sum(-1) + self.intercept_

    @torch.no_grad()
    def saliency(self, X: ScanData, modality: str | None = None) -> np.ndarray:
        """Compute each region's contribution to the prediction.

        Parameters
        ----------
        X : sequence of Scan, or ndarray of shape (n_scans, n_regions, n_regions)
            Scans, or their FC as Pearson's r.
        modality : {"fc", "sc"}, optional
            Return only the contribution of this modality. By default, the sum of both.

        Returns
        -------
        saliency : ndarray of shape (n_scans, n_outputs, n_regions)
            In logits, or in the target's units. Its sum over regions plus `intercept_` equals
            `predict_scores(X)`.
        """
        if modality is not None:
            check_choice(modality, "modality", MODALITIES)
        chunks = [
            self.head_.compute_saliency(
                inputs.blocks, self._run_network(inputs, "regional"), self.slope_, self.intercept_
            )
            for inputs in self._transform_in_chunks(self._check_phenotype_input(X))
        ]
        saliency = np.concatenate(chunks, 1)
        return saliency.sum(0) if modality is None else saliency[MODALITIES.index(modality)]

    def get_edge_weights(self) -> np.ndarray | None:
        """Return the ridge regressions' weights on standardized FC, summed over its feature blocks.

        Returns
        -------
        weights : ndarray of shape (n_outputs, n_edges), or None
            Edges are in the order of `numpy.triu_indices(n_regions_, 1)`. A positive weight raises
            the logit or the value. None in reconstruction, and without ridge regressions.
        """
        check_is_fitted(self, "n_regions_")
        if not (isinstance(self.backbone_, DefaultBackbone) and self.head_):
            return None
        scalers = self.backbone_.feature_extractor.scalers
        terms = [
            weights.T * scalers[name].gain
            for name, weights in self.head_.linear_weights.items()
            if name not in (*REGIONAL_BLOCKS, SC_BLOCK)
        ]
        return torch.stack(terms).sum(0).cpu().double().numpy() if terms else None

    def _predict_edges(self, scans: list[Scan]) -> Tensor:
        chunks = [
            self.decoder_.predict(inputs.blocks, self._run_network(inputs, "edges"))
            for inputs in self._transform_in_chunks(scans)
        ]
        return torch.cat(chunks)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        config = build_config(self.preset, self.without)
        if isinstance(self.modalities, str) or {*self.modalities} not in ({"fc"}, {"fc", "sc"}):
            raise ValueError(
                f"modalities must be ('fc',) or ('fc', 'sc'); got {self.modalities!r}."
            )
        if "sc" in self.modalities and not (
            config.has_linear_path and self.task != "reconstruction"
        ):
            raise ValueError(
                "modalities with 'sc' requires a phenotype and the ridge regressions; got "
                f"task={self.task!r}, preset={self.preset!r} and without={self.without!r}."
            )
        check_scalar(self.tune, "tune", Integral, min_val=0)
        weights = np.asarray(self.loss_weights)
        if weights.shape != (2,) or weights.dtype.kind not in "iuf" or not weights.min() >= 0:
            raise ValueError(f"loss_weights must be 2 numbers >= 0; got {self.loss_weights!r}.")

    def _prepare_fit(self, scans: list[Scan], targets: Tensor | None) -> PreparedFit:
        config = build_config(self.preset, self.without)
        has_sc = any(scan.sc is not None for scan in scans)
        has_decoder = targets is None or (has_sc and config.has_decoder and config.has_network)
        config = replace(config, has_decoder=has_decoder)
        n_outputs = 0 if targets is None else targets.shape[1]
        backbone, inputs = BACKBONES[self.preset].fit(
            config, scans, n_outputs, self.modalities, self._device
        )
        self.backbone_: PaperBackbone | DefaultBackbone = backbone
        self.decoder_: Any = None
        self.head_: Any = None
        self.weights_: dict[str, Tensor] = {}
        self.search_: list[dict[str, float]] = []
        self.loss_weights_: LossWeights | None = None

        sc = None
        if has_decoder:
            decoder_type = backbone.decoder_type
            sc = self._fit_sc_scaler(scans, decoder_type.logarithmic)
            self.decoder_, sc = decoder_type.fit(sc, inputs.blocks, scans, config.has_linear_path)
        if not config.has_network:
            return PreparedFit((), lambda results: self._fit_head(scans, inputs, targets, None))
        return self._prepare_network(scans, inputs, targets, sc)

    def _prepare_network(
        self, scans: list[Scan], inputs: Inputs, targets: Tensor | None, sc: Tensor | None
    ) -> PreparedFit:
        """Return one training task for each pair of loss weights, and select the best result."""
        backbone, seed = self.backbone_, resolve_seed(self.random_state)
        phenotype_loss = build_phenotype_loss(targets, scans, backbone.balances_classes)
        training_config = TRAINING_CONFIGS[self.preset]
        n_trials = self.tune if targets is not None and sc is not None else 0  # needs both losses
        trials = sample_loss_weights(self.loss_weights, n_trials, seed)

        def compute_loss(weights: LossWeights, outputs: Outputs, indices: Tensor) -> Tensor:
            sc_loss = 0 if sc is None else compute_edge_loss(outputs["edges"], sc[indices])
            return weights[0] * sc_loss + weights[1] * phenotype_loss(outputs["scores"], indices)

        def finalize(results: list[TrainingResult]) -> None:
            best = 0
            if n_trials:
                losses = [r.compute_validation_loss(phenotype_loss, scans) for r in results]
                self.search_ = [
                    {"eta1": eta1, "eta2": eta2, "validation_loss": loss}
                    for (eta1, eta2), loss in zip(trials, losses, strict=True)
                ]
                best = int(np.argmin(losses))
            self.loss_weights_ = trials[best]
            self.weights_, self.history_ = results[best].weights, results[best].history
            self._fit_head(scans, inputs, targets, results[best])

        settings = (scans, targets, training_config, seed, backbone.config)
        tasks = [
            TrainingTask(backbone.build_network, inputs.graphs, loss, *settings)
            for loss in (partial(compute_loss, weights) for weights in trials)
        ]
        return PreparedFit(tasks, finalize)

    def _fit_head(
        self,
        scans: list[Scan],
        inputs: Inputs,
        targets: Tensor | None,
        result: TrainingResult | None,
    ) -> None:
        if targets is None:
            return
        scores = self._run_network(inputs, "regional")
        network_mean = None if scores is None else compute_participant_mean(scores, scans)
        self.head_, self.slope_, self.intercept_ = self.backbone_.head_type.fit(
            inputs.blocks, targets, scans, result, network_mean, self.slope_, self.intercept_
        )

    def _transform_in_chunks(self, scans: list[Scan]) -> Iterator[Inputs]:
        chunk_size = compute_batch_size(self.n_regions_**2, self._device)
        for start in range(0, len(scans), chunk_size):
            yield self.backbone_.transform(scans[start : start + chunk_size])

    def _run_network(self, inputs: Inputs, output_name: str) -> Tensor | None:
        if not self.backbone_.config.has_network:
            return None
        build_network = self.backbone_.build_network
        return compute_mean_output(build_network, self.weights_, inputs.graphs, output_name)
