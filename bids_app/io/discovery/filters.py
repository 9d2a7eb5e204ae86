"""BIDS filter files in fMRIPrep's format: the required entities for each type of scan."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bids_app.errors import UsageError
from bids_app.io.discovery.layout import get_entity_names
from bids_app.io.files import read_json

FILTER_KEYS = ("t1w", "bold", "dwi", "fmap")
IGNORED_FILTER_KEYS = ("t2w", "flair", "sbref", "roi", "pet", "asl")  # other apps read these
Filters = dict[str, dict[str, Any]]


def read_filters(path: Path | None) -> Filters:
    """Read a filter file; raise `UsageError` for unknown keys, which would select nothing."""
    content = read_json(path) if path else {}
    if not isinstance(content, dict) or not all(isinstance(v, dict) for v in content.values()):
        raise UsageError(f'{path} must be a JSON object such as {{"bold": {{"task": "rest"}}}}.')
    filters = {key.lower(): entities for key, entities in content.items()}
    for key, entities in filters.items():
        if key not in FILTER_KEYS + IGNORED_FILTER_KEYS:
            raise UsageError(
                f"{path} has the unknown key {key!r}. Use one of {', '.join(FILTER_KEYS)}."
            )
        if unknown := entities.keys() - get_entity_names():
            raise UsageError(
                f"{path} has the unknown entity {min(unknown)!r}. Use pybids' full names, such as "
                "session, task, acquisition, direction and run."
            )
    return filters


def matches_filter(entities: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
    """Return whether `entities` have the `expected` values; None means absent, `*` any value."""
    return all(_matches_value(entities.get(name), value) for name, value in expected.items())


def _matches_value(actual: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return any(_matches_value(actual, value) for value in expected)
    if actual is None or expected is None:
        return actual is expected
    if isinstance(actual, int) and str(expected).isdigit():  # run-01 is run 1
        return actual == int(expected)
    return expected == "*" or str(actual).lstrip(".") == str(expected).lstrip(".")
