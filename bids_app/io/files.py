"""Atomic file output: every file is written under a temporary name, then renamed."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bids_app.errors import InvalidDatasetError, MissingInputError, OutputError

TEMPORARY_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same extension, renamed to `path` if the block completes."""
    temporary_path = path.with_name(f"{_create_temporary_name()}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(
            f"Cannot write {path}: {error.strerror or error}. Free disk space or choose a "
            "writable directory, and run again."
        ) from error


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield the path of a temporary directory in `parent`, and remove it when the block ends."""
    directory = parent / _create_temporary_name()
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Wait for an exclusive lock on `directory`, which ends with the block or the process.

    Without `flock`, the block runs unlocked: filelock's fallback would outlive a killed job.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as file:
        with suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def remove_stale_files(directory: Path, before: float, recursive: bool = True) -> None:
    """Remove the temporary files and staging directories of killed runs.

    Parameters
    ----------
    directory : Path
        The directory to search.
    before : float
        POSIX time. Files modified later are retained, as are those of a running process.
    recursive : bool, optional
        Whether to search subdirectories too.
    """
    pattern = f"**/{TEMPORARY_PREFIX}*" if recursive else f"{TEMPORARY_PREFIX}*"
    for path in list(directory.glob(pattern)):
        with suppress(FileNotFoundError):  # a concurrent job has just renamed the file
            is_old = path.stat().st_mtime < before
            if is_old and not psutil.pid_exists(int(path.name.split("-")[1])):
                (shutil.rmtree if path.is_dir() else os.remove)(path)


def require_file(path: Path) -> Path:
    """Return `path`, or raise `MissingInputError` if it is not an existing file."""
    if path.is_symlink() and not path.exists():
        raise MissingInputError(
            f"{path} is a symbolic link whose target is missing. Fetch it with `datalad get`."
        )
    if not path.is_file():
        raise MissingInputError(f"{path} does not exist. Check the path.")
    return path


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON: arrays become lists, and a number that is not finite becomes null."""
    text = json.dumps(content, default=lambda value: value.tolist())
    finite = json.loads(text, parse_constant=lambda _: None)
    write_text(path, json.dumps(finite, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file."""
    try:
        return json.loads(require_file(path).read_bytes())
    except ValueError as error:
        raise InvalidDatasetError(
            f"{path} is not valid JSON: {error}. Correct the syntax at that position."
        ) from error


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write an `.npz` file that opens without pickle."""
    with write_atomically(path) as temporary_path:
        np.savez_compressed(temporary_path, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read an `.npz` file."""
    with np.load(path) as archive:
        return dict(archive)


def _create_temporary_name() -> str:
    """Return a unique name with the process ID, which `remove_stale_files` parses."""
    return f"{TEMPORARY_PREFIX}{os.getpid()}-{uuid.uuid4().hex[:8]}"
