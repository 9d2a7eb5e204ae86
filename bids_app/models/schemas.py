"""The stored fields of every class in a saved model.

Each mapping is from a stored key to a Python attribute. Attributes and classes can be renamed
freely. To add, remove or rename a stored key, add a migration to `migrations.py`. Network weights
are stored under their `state_dict` names, so renaming a layer needs a migration too.
"""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Schema:
    """The constructor `parameters` and `fitted` attributes of the class at `class_path`."""

    class_path: str  # relative to this package; imported on demand
    parameters: dict[str, str]
    fitted: dict[str, str] = field(default_factory=dict)

    def get_fitted_fields(self, task: str | None) -> dict[str, str]:
        """Return all fitted fields of an instance whose `task` parameter has this value."""
        return self.fitted | TASK_FIELDS[task]


def check_fields(kind: str, actual: Collection[str], expected: Collection[str]) -> None:
    """Raise `ValueError` unless the `actual` field names are the `expected` ones."""
    unknown, missing = sorted({*actual} - {*expected}), sorted({*expected} - {*actual})
    if unknown or missing:
        raise ValueError(f"schema {kind!r}: unknown fields {unknown}, missing fields {missing}")


def _map_keys(*unchanged: str, **renamed: str) -> dict[str, str]:
    return {key: key for key in unchanged} | renamed


TASK_FIELDS = {
    "classification": _map_keys("classes_", "slope_", "intercept_", shares_="class_prior_"),
    "regression": _map_keys("slope_", "intercept_"),
    "reconstruction": {},
    None: {},
}
_PARAMETERS = _map_keys("task", "device", "random_state")
_FITTED = _map_keys("history_", regions_="n_regions_", sc_scale_="sc_scaler_")
_RIDGE_FITTED = _FITTED | _map_keys(
    "ridge_", mean_="target_mean_", candidate_="candidate_index_", adjustment_="residualizer_"
)

SCHEMAS = {
    # Estimators
    "baseline-network": Schema(
        "baselines.neural:NeuralBaseline",
        _PARAMETERS | _map_keys("architecture", "polarity", "preset"),
        _FITTED
        | _map_keys(
            "weights_",
            "network_options_",
            graphs_="graph_builder_",
            spread_="fc_std_",
            sizes_="layer_sizes_",
        ),
    ),
    "bebop": Schema(
        "bebop.estimator:BEBOP",
        _map_keys("preset", "tune", "epochs", "device", "random_state"),
        _map_keys("history_", "accuracies_", "weights_", recipe_="hyperparameters_"),
    ),
    "bebop-readout": Schema(
        "bebop.readout:BEBOPReadout", _PARAMETERS, _RIDGE_FITTED | _map_keys("acquisition_range_")
    ),
    "constant": Schema("references:Constant", _PARAMETERS, _FITTED | _map_keys("mean_sc_")),
    "dsbgm": Schema(
        "dsbgm.estimator:DSBGM",
        _PARAMETERS | _map_keys("preset", "without", "loss_weights", "tune", "modalities"),
        _FITTED
        | _map_keys("backbone_", "decoder_", "head_", "weights_", "search_", "loss_weights_"),
    ),
    "mksvm": Schema(
        "baselines.mksvm:MultiKernelSVM",
        _PARAMETERS | _map_keys("polarity"),
        _FITTED | _map_keys("weights_", fc_="fc_residualizer_", adjustments_="residualizers_"),
    ),
    "tangent-ridge": Schema(
        "references:TangentRidge", _PARAMETERS, _RIDGE_FITTED | _map_keys("mean_fc_", "shrinkages_")
    ),
    "tbne": Schema(
        "baselines.tbne:TensorEmbedding",
        _PARAMETERS | _map_keys("polarity"),
        _RIDGE_FITTED | _map_keys("factors_", fc_="fc_residualizer_"),
    ),
    # Shared components
    "adjustment": Schema(
        "adjustment:CovariateResidualizer",
        _map_keys("mean", "slopes", "covariate_mean", "precision"),
    ),
    "graph-builder": Schema(
        "graphs:GraphBuilder",
        _map_keys(
            from_signals="uses_signals", fc="fc_residualizer", statistics="statistics_residualizer"
        ),
    ),
    "ridge": Schema("ridge:Ridge", _map_keys("weights", "loadings")),
    "sc-scale": Schema("sc_scaling:SCScaler", _map_keys("unit", largest="maximum")),
    # Components of DSBGM
    "blended-head": Schema(
        "dsbgm.heads:BlendedHead",
        _map_keys("network_mean", "linear_weights", "blend_weights", "link"),
    ),
    "default-backbone": Schema(
        "dsbgm.backbones:DefaultBackbone",
        _map_keys("config", "graph_builder", "n_channels", "n_outputs", "feature_extractor"),
    ),
    "edge-model": Schema(
        "dsbgm.sc_regression:SCResidualRegressor",
        _map_keys(
            block="block_name",
            mean="mean_sc",
            spread="sc_std",
            neighbours="neighbor_weights",
            whole="global_ridge",
            rows="training_rows",
            dual="dual_coefficients",
            blend="blend_weights",
        ),
    ),
    "features": Schema(
        "dsbgm.features:FeatureExtractor", _map_keys(mean_fc="reference", squashes="scalers")
    ),
    "network-head": Schema("dsbgm.heads:NetworkHead", _map_keys("network_mean")),
    "paper-backbone": Schema(
        "dsbgm.backbones:PaperBackbone",
        _map_keys("config", "graph_builder", "n_channels", "n_outputs"),
    ),
    "recipe": Schema(
        "dsbgm.config:DSBGMConfig",
        _map_keys(
            "heads",
            "width",
            "has_skip_connection",
            "network_block",
            "encoder_gain",
            layers="n_layers",
            decoder="has_decoder",
            network="has_network",
            rich="region_specific",
            linear="has_linear_path",
        ),
    ),
    "residual-decoder": Schema(
        "dsbgm.decoders:ResidualDecoder", _map_keys("mean_sc", "residual_std", "regressor")
    ),
    "sigmoid-decoder": Schema("dsbgm.decoders:SigmoidDecoder", {}),
    "squash": Schema(
        "dsbgm.features:SoftClipScaler",
        _map_keys("scale", "gain", before="input_residualizer", after="output_residualizer"),
    ),
}
