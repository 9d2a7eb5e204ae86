"""Upgrades of a saved model's JSON description to the current format.

A migration edits one stored object, `{"kind", "parameters", "learned"}`, in place. It uses stored
keys only, and supplies only fields that the earlier format did not have.
"""

from collections.abc import Callable
from typing import Any

# 1: release 0.1.0; 2: releases 0.2.0 and 0.2.1; 3: release 0.3.0.
FORMAT_VERSION = 4
StoredObject = dict[str, Any]


def migrate_description(description: Any, version: int) -> Any:
    """Return a copy of `description`, which has format `version`, in the current format."""
    if isinstance(description, list):
        return [migrate_description(item, version) for item in description]
    if not isinstance(description, dict):
        return description
    migrated = {key: migrate_description(item, version) for key, item in description.items()}
    for source_version, kind, migrate in MIGRATIONS:
        if version <= source_version and migrated.get("kind") == kind:
            migrate(migrated)
    return migrated


def _add_unit_gain(scaler: StoredObject) -> None:
    scaler["parameters"].setdefault("gain", 1.0)


def _add_empty_precision(residualizer: StoredObject) -> None:
    residualizer["parameters"]["precision"] = None


def _add_empty_mean_sc(constant: StoredObject) -> None:
    if constant["parameters"]["task"] != "reconstruction":
        constant["learned"]["mean_sc_"] = None


def _split_dsbgm(dsbgm: StoredObject) -> None:
    """Move the flat fitted attributes of DSBGM into its backbone, decoder and head."""
    fitted = dsbgm["learned"]
    config = fitted["recipe_"]["parameters"]
    if not config["network"]:
        fitted |= {"channels_": 0, "search_": [], "loss_weights_": None, "centre_": None}

    def extract(kind: str, **keys: str) -> StoredObject:
        parameters = {new_key: fitted.pop(old_key) for new_key, old_key in keys.items()}
        return {"kind": kind, "parameters": parameters, "learned": {}}

    backbone = {
        "config": "recipe_",
        "graph_builder": "graphs_",
        "n_channels": "channels_",
        "n_outputs": "outputs_",
    }
    has_head = dsbgm["parameters"]["task"] != "reconstruction"
    fitted |= {"decoder_": None, "head_": None}
    if config["rich"]:
        fitted["backbone_"] = extract("default-backbone", **backbone, feature_extractor="features_")
        if config["decoder"]:
            fitted["decoder_"] = extract(
                "residual-decoder",
                mean_sc="mean_sc_",
                residual_std="sc_spread_",
                regressor="wiring_",
            )
        if has_head:
            fitted["head_"] = extract(
                "blended-head",
                network_mean="centre_",
                linear_weights="linear_",
                blend_weights="gains_",
                link="link_",
            )
    else:
        fitted["backbone_"] = extract("paper-backbone", **backbone)
        if config["decoder"]:
            fitted["decoder_"] = extract("sigmoid-decoder")
        if has_head:
            fitted["head_"] = extract("network-head", network_mean="centre_")
    for unused_key in ("features_", "wiring_", "centre_", "linear_", "gains_", "link_"):
        fitted.pop(unused_key, None)


def _rename_layers(estimator: StoredObject) -> None:
    renamed = {"neighbours": "convolution", "own": "skip", "codes": "embeddings"}
    weights = estimator["learned"]["weights_"]
    weights["dict"] = {
        ".".join(renamed.get(layer, layer) for layer in name.split(".")): value
        for name, value in weights["dict"].items()
    }


def _add_fc_modality(dsbgm: StoredObject) -> None:
    dsbgm["parameters"]["modalities"] = {"tuple": ["fc"]}


def _add_network_settings(config: StoredObject) -> None:
    config["parameters"] |= {"has_skip_connection": False, "network_block": "tangent-0.5"}


def _add_unit_encoder_gain(config: StoredObject) -> None:
    config["parameters"]["encoder_gain"] = 1.0


def _add_empty_network_options(baseline: StoredObject) -> None:
    baseline["learned"]["network_options_"] = {"dict": {}}


def _remove_block_settings(extractor: StoredObject) -> None:
    """Remove the fields that the names of the scalers imply."""
    del extractor["parameters"]["shrinkages"], extractor["parameters"]["from_signals"]


# The last format that needs the migration, the kind of object, and the migration; oldest first.
MIGRATIONS: list[tuple[int, str, Callable[[StoredObject], None]]] = [
    (1, "squash", _add_unit_gain),
    (2, "adjustment", _add_empty_precision),
    (2, "constant", _add_empty_mean_sc),
    (2, "dsbgm", _split_dsbgm),
    (2, "dsbgm", _rename_layers),
    (2, "baseline-network", _rename_layers),
    (2, "dsbgm", _add_fc_modality),
    (2, "recipe", _add_network_settings),
    (2, "baseline-network", _add_empty_network_options),
    (2, "features", _remove_block_settings),
    (3, "recipe", _add_unit_encoder_gain),
]
