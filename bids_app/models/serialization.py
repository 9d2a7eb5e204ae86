"""Conversion of a fitted estimator to arrays and JSON, and back. Loading executes no stored code.

The description is a tree of JSON values. Each object in it is tagged by a key: `array`, `tensor` or
`bfloat16` (the name of an array), `labels`, `tuple`, `dict`, or `kind` (a key of `SCHEMAS`, with
the constructor's `parameters` and the `learned` attributes).
"""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator

from bids_app.errors import UnusableDataError
from bids_app.models.migrations import FORMAT_VERSION, migrate_description
from bids_app.models.schemas import SCHEMAS, check_fields

Arrays = dict[str, np.ndarray]
_KINDS = {f"{__package__}.{schema.class_path}": kind for kind, schema in SCHEMAS.items()}


def serialize_model(estimator: BaseEstimator) -> tuple[Arrays, dict[str, Any]]:
    """Return the arrays of a fitted `estimator`, for safetensors, and its description, for JSON."""
    arrays: Arrays = {}
    model = _encode_value(estimator, "model", arrays)
    return arrays, {"format_version": FORMAT_VERSION, "model": model}


def deserialize_model(
    arrays: Arrays, description: dict[str, Any], device: str | torch.device = "cpu"
) -> Any:
    """Rebuild an estimator on `device` from the output of `serialize_model` of any release.

    Raises
    ------
    UnusableDataError
        If the format is newer than `FORMAT_VERSION`, or a field is unknown or missing.
    """
    try:
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise UnusableDataError(
                f"The saved model has format version {version}, but this release reads up to "
                f"{FORMAT_VERSION}. Upgrade connectomap."
            )
        return _decode_value(migrate_description(description["model"], version), arrays, device)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"unknown or missing key {error}" if isinstance(error, KeyError) else error
        raise UnusableDataError(
            f"The saved model is damaged ({reason}). Copy it again, or train it again."
        ) from error


def _encode_value(value: Any, name: str, arrays: Arrays) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().contiguous()
        if value.dtype == torch.bfloat16:  # NumPy has no such dtype, so the bits are stored
            arrays[name] = value.view(torch.int16).numpy()
            return {"bfloat16": name}
        arrays[name] = value.numpy()
        return {"tensor": name}
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OU":
            return {"labels": value.tolist()}
        arrays[name] = value.copy(order="C")
        return {"array": name}
    if isinstance(value, list | tuple):
        items = list(_encode_items(enumerate(value), name, arrays).values())
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": _encode_items(value.items(), name, arrays)}
    if isinstance(value, BaseEstimator) or is_dataclass(value):
        return _encode_object(value, name, arrays)
    if isinstance(value, np.random.RandomState):  # prediction draws no random numbers
        return None
    return value.item() if isinstance(value, np.generic) else value


def _encode_items(items: Iterable[tuple[Any, Any]], name: str, arrays: Arrays) -> dict[str, Any]:
    return {key: _encode_value(item, f"{name}.{key}", arrays) for key, item in items}


def _encode_object(instance: Any, name: str, arrays: Arrays) -> dict[str, Any]:
    kind = _KINDS[f"{type(instance).__module__}:{type(instance).__name__}"]
    schema = SCHEMAS[kind]
    fitted = schema.get_fitted_fields(getattr(instance, "task", None))
    if is_dataclass(instance):
        attributes = [field.name for field in fields(instance)]
    else:  # a refit for another task can leave attributes of the earlier one
        stale = {*schema.get_fitted_fields("classification").values()} - {*fitted.values()}
        attributes = [key for key in vars(instance) if key[0] != "_" and key not in stale]
    check_fields(kind, attributes, (schema.parameters | fitted).values())

    def encode_fields(mapping: dict[str, str]) -> dict[str, Any]:
        values = {key: getattr(instance, attribute) for key, attribute in mapping.items()}
        portable = values | ({"device": None} if "device" in values else {})
        return _encode_items(portable.items(), name, arrays)

    parameters = encode_fields(schema.parameters)
    return {"kind": kind, "parameters": parameters, "learned": encode_fields(fitted)}


def _decode_value(value: Any, arrays: Arrays, device: str | torch.device) -> Any:
    match value:
        case list():
            return [_decode_value(item, arrays, device) for item in value]
        case {"tensor": name}:
            return torch.tensor(arrays[name], device=device)
        case {"bfloat16": name}:
            return torch.tensor(arrays[name], device=device).view(torch.bfloat16)
        case {"array": name}:
            return arrays[name]
        case {"labels": labels}:
            return np.array(labels)
        case {"tuple": items}:
            return tuple(_decode_value(items, arrays, device))
        case {"dict": items}:
            return {key: _decode_value(item, arrays, device) for key, item in items.items()}
        case dict():
            return _decode_object(value, arrays, device)
    return value


def _decode_object(stored: dict[str, Any], arrays: Arrays, device: str | torch.device) -> Any:
    schema = SCHEMAS[stored["kind"]]

    def decode_fields(values: dict[str, Any], mapping: dict[str, str]) -> dict[str, Any]:
        check_fields(stored["kind"], values, mapping)
        return {mapping[key]: _decode_value(item, arrays, device) for key, item in values.items()}

    parameters = decode_fields(stored["parameters"], schema.parameters)
    if "device" in parameters:
        parameters["device"] = device
    instance = resolve_name(f"{__package__}.{schema.class_path}")(**parameters)
    fitted = schema.get_fitted_fields(parameters.get("task"))
    vars(instance).update(decode_fields(stored["learned"], fitted))
    return instance
