import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, load_file, save

from bids_app.errors import UnusableDataError
from bids_app.models.ensemble_training import TRAINING_CONFIGS
from bids_app.models.registry import BASELINES, build_model
from bids_app.models.scans import Scan
from bids_app.models.serialization import deserialize_model, serialize_model
from bids_app.models.training import Schedule
from tests.models.cohorts import N_REGIONS, make_classification, make_regression, predict_task

SAVED = Path(__file__).with_name("saved")
MODELS = [
    *((f"{name}-positive", "classification", "default") for name in BASELINES),
    ("constant", "regression", "default"),
    ("tangent-ridge", "reconstruction", "default"),
    ("dsbgm", "classification", "paper"),
    ("dsbgm", "regression", "default"),
    ("dsbgm", "reconstruction", "default"),
    ("dsbgm-network", "classification", "default"),
]


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    for preset, config in TRAINING_CONFIGS.items():
        monkeypatch.setitem(
            TRAINING_CONFIGS, preset, replace(config, schedule=Schedule(3, 1e-2, 3))
        )


def round_trip(model):
    arrays, description = serialize_model(model)
    return deserialize_model(load(save(arrays)), json.loads(json.dumps(description)))


def fit_model(name, task, preset):
    scans, y = make_classification(12) if task == "classification" else make_regression(12)
    return build_model(name, task, preset=preset).fit(scans, y), scans


@pytest.mark.parametrize(("name", "task", "preset"), MODELS)
def test_deserialize_model_round_trip_predicts_same_values(name, task, preset):
    model, scans = fit_model(name, task, preset)
    np.testing.assert_allclose(
        predict_task(round_trip(model), scans), predict_task(model, scans), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.stem)
def test_deserialize_model_formats_1_and_2_predicts_pinned_values(path):
    arrays = load_file(path.with_suffix(".safetensors"))
    model = deserialize_model(arrays, json.loads(path.read_text()))
    scans = [Scan(fc) for fc in arrays["fc"]]
    np.testing.assert_allclose(predict_task(model, scans), arrays["expected"], rtol=1e-3, atol=1e-3)


def test_serialize_model_sc_ridge_uses_two_bytes_per_value():
    model, scans = fit_model("tangent-ridge", "reconstruction", "default")
    arrays, edges = serialize_model(model)[0], N_REGIONS * (N_REGIONS - 1) // 2
    tables = arrays["model.ridge_.weights"], arrays["model.ridge_.loadings"]
    assert [table.nbytes for table in tables] == [2 * len(scans) * edges] * 2


def test_deserialize_model_unlisted_class_raises():
    model = {"kind": "collections.Counter", "parameters": {}, "learned": {}}
    with pytest.raises(UnusableDataError, match="damaged"):
        deserialize_model({}, {"format_version": 1, "model": model})


def test_deserialize_model_newer_format_requests_upgrade():
    with pytest.raises(UnusableDataError, match="Upgrade"):
        deserialize_model({}, {"format_version": 99})


@pytest.mark.parametrize("section", ["parameters", "learned"])
def test_deserialize_model_unknown_or_missing_field_raises(section):
    arrays, description = serialize_model(fit_model("dsbgm", "classification", "paper")[0])
    fields = description["model"][section]
    for key in list(fields):
        value = fields.pop(key)
        with pytest.raises(UnusableDataError, match=rf"missing fields \['{key}'\]"):
            deserialize_model(arrays, description)
        fields[key] = value
    fields["extra_"] = 1
    with pytest.raises(UnusableDataError, match=r"unknown fields \['extra_'\]"):
        deserialize_model(arrays, description)


def test_deserialize_model_format_1_with_missing_field_raises():
    description = json.loads((SAVED / "regression.json").read_text())
    del description["model"]["learned"]["gains_"]
    with pytest.raises(UnusableDataError, match="gains_"):
        deserialize_model(load_file(SAVED / "regression.safetensors"), description)


def test_serialize_model_attribute_outside_schema_raises():
    model, _ = fit_model("constant", "regression", "default")
    model.extra_ = 1
    with pytest.raises(ValueError, match="extra_"):
        serialize_model(model)
