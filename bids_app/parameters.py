"""Validation and documentation of dataclass fields, derived from their type annotations."""

import inspect
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, fields
from functools import wraps
from numbers import Integral, Real
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

from bids_app.errors import ParameterTypeError, ParameterValueError

ClassT = TypeVar("ClassT", bound=type)


def convert_parameter(name: str, value: Any, annotation: Any) -> Any:
    """Validate `value` and convert it to the annotated type.

    Parameters
    ----------
    name : str
        Name of the parameter, for error messages.
    value : object
        A string may stand for a path, any iterable for a tuple, and one string or path for a
        variable-length tuple of one element.
    annotation : type
        `bool`, `int`, `float`, `str`, `Path`, a `Literal`, a homogeneous tuple of these, or the
        union of one of them with None.

    Returns
    -------
    object
        The converted value. Paths are absolute, because cluster jobs start in another directory.
    """
    origin, arguments = get_origin(annotation), get_args(annotation)
    message = f"{name} must be {format_annotation(annotation)}, got {value!r}."
    if NoneType in arguments:
        return None if value is None else convert_parameter(name, value, arguments[0])
    if origin is tuple:
        if isinstance(value, str | os.PathLike):
            value = [value]
        if not isinstance(value, Iterable) or isinstance(value, Mapping):
            raise ParameterTypeError(message)
        elements = tuple(convert_parameter(name, element, arguments[0]) for element in value)
        if ... not in arguments and len(elements) != len(arguments):
            raise ParameterValueError(message)
        return elements
    if origin is Literal:
        if not isinstance(value, str) or value not in arguments:
            raise ParameterValueError(message)
        return str(value)
    if annotation in (str, Path) and isinstance(value, str | os.PathLike):
        return Path(value).absolute() if annotation is Path else str(os.fspath(value))
    is_boolean = isinstance(value, bool) or getattr(value, "dtype", None) == "bool"
    if annotation is bool and (is_boolean or (isinstance(value, Integral) and value in (0, 1))):
        return bool(value)
    if not is_boolean and isinstance(value, {int: Integral, float: Real}.get(annotation, ())):
        return annotation(value)
    raise ParameterTypeError(message)


def format_annotation(annotation: Any) -> str:
    """Return a type annotation in numpydoc notation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if NoneType in arguments:
        return f"{format_annotation(arguments[0])} or None"
    if origin is tuple:
        container = "sequence" if ... in arguments else "pair"
        return f"{container} of {format_annotation(arguments[0])}"
    if origin is Literal:
        return "{" + ", ".join(map(repr, arguments)) + "}"
    return "path-like" if annotation is Path else annotation.__name__


def apply_presets(presets: Mapping[str, dict[str, Any]]) -> Callable[[ClassT], ClassT]:
    """Return a class decorator that makes `preset` select the defaults of other arguments."""

    def decorate(cls: ClassT) -> ClassT:
        initialize = cls.__init__  # type: ignore[misc]

        @wraps(initialize)
        def initialize_with_preset(self: Any, **options: Any) -> None:
            initialize(self, **presets.get(str(options.get("preset")), {}) | options)

        cls.__init__ = initialize_with_preset  # type: ignore[misc]
        return cls

    return decorate


def document_parameters(cls: ClassT) -> ClassT:
    """Replace `{parameters}` in a dataclass's docstring with the `help` metadata of its fields."""
    lines = []
    for field in fields(cls):  # type: ignore[arg-type]
        default = "" if field.default is MISSING else f", default={field.default!r}"
        lines.append(f"{field.name} : {format_annotation(field.type)}{default}")
        lines += [f"    {line}" for line in textwrap.wrap(field.metadata["help"], 92)]
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "").replace("{parameters}", "\n".join(lines))
    return cls
