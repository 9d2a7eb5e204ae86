"""Content hashes of inputs, which do not change when a file is copied or moved."""

import hashlib
import json
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any

from bids_app.errors import MissingInputError
from bids_app.io.files import require_file

GZIP_TRAILER_BYTES = 8  # a gzip file ends with the checksum and length of its whole content


def compute_hash(value: Any) -> str:
    """Return a 20-digit hexadecimal hash of JSON values, dataclasses and paths.

    A path is hashed as its file's name and content. A dataclass is hashed as its values in
    declaration order, so no hash depends on a Python name.
    """
    text = json.dumps(value, sort_keys=True, default=_encode_value)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def collect_paths(value: Any) -> list[Path]:
    """Return the unique paths in nested JSON values and dataclasses."""
    paths: list[Path] = []
    json.dumps(
        value, default=lambda item: paths.append(item) if isinstance(item, Path) else asdict(item)
    )
    return list(dict.fromkeys(paths))


def _encode_value(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        values = [getattr(value, field.name) for field in fields(value)]
        while values and values[-1] is None:  # so that appending an optional field changes no hash
            values.pop()
        return values
    size = require_file(value).stat().st_size
    try:
        with value.open("rb") as file:
            file.seek(max(0, size - GZIP_TRAILER_BYTES) if value.suffix == ".gz" else 0)
            return [value.name, size, hashlib.file_digest(file, "sha256").hexdigest()]
    except PermissionError as error:
        raise MissingInputError(
            f"Cannot read {value}: permission denied. Obtain read access to it."
        ) from error
