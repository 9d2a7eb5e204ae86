"""Input and output of training: the scans that jobs share, cached folds, and saved models."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from bids_app.device import select_device
from bids_app.errors import UnusableDataError
from bids_app.io.files import read_json, require_file, write_atomically, write_json, write_text
from bids_app.models.scans import Run, Scan
from bids_app.models.serialization import deserialize_model, serialize_model


@dataclass(frozen=True)
class FoldCache:
    """The cached folds of the `analysis` directory, stored in `work_directory`.

    Analyses share folds. Each leaves a marker file in those it uses; a fold without one is deleted.
    """

    work_directory: Path
    analysis: Path
    _used_directories: set[Path] = field(default_factory=set)

    def register_fold(self, key: str) -> Path:
        """Mark the fold with the cache `key` as used, and return its directory."""
        directory = self.work_directory / "folds" / key
        write_text(directory / f"{self._analysis_hash}.used", "")
        self._used_directories.add(directory)
        return directory

    def prune(self) -> None:
        """Release the folds that earlier runs of this analysis used and this run did not."""
        marker_name = f"{self._analysis_hash}.used"
        markers = self.work_directory.glob(f"folds/*/{marker_name}")
        for directory in {marker.parent for marker in markers} - self._used_directories:
            (directory / marker_name).unlink()
            if not any(directory.glob("*.used")):
                shutil.rmtree(directory, ignore_errors=True)

    @contextmanager
    def share_scans(self, scans: Sequence[Scan]) -> Iterator[Path]:
        """Yield a temporary file for `read_scans`; also remove the files of a killed run."""
        path = self.work_directory / f"scans-{self._analysis_hash}" / "scans.bin"
        try:
            write_scans(path, scans)
            yield path
        finally:
            shutil.rmtree(path.parent, ignore_errors=True)

    @property
    def _analysis_hash(self) -> str:
        return joblib.hash(str(self.analysis.resolve()))


def write_scans(path: Path, scans: Sequence[Scan]) -> None:
    """Write the scans' arrays contiguously as float32, with a JSON index of their offsets."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:

        def write_array(array: np.ndarray | None) -> list | None:
            if array is None:
                return None
            start = file.tell()
            file.write(array.astype(np.float32, copy=False).tobytes())
            return [start, array.shape]

        index = [
            vars(scan)
            | {"fc": write_array(scan.fc), "sc": write_array(scan.sc)}
            | {"runs": [vars(run) | {"signals": write_array(run.signals)} for run in scan.runs]}
            for scan in scans
        ]
    write_json(path.with_suffix(".json"), index)


def read_scans(path: Path) -> list[Scan]:
    """Memory-map the scans, so that jobs on one machine share their memory."""
    stored = np.memmap(path, mode="c")

    def read_array(location: list | None) -> Any:
        if location is None:
            return None
        offset, shape = location
        return np.ndarray(shape, np.float32, stored, offset)

    def build_scan(entry: dict[str, Any]) -> Scan:
        runs = tuple(Run(**run | {"signals": read_array(run["signals"])}) for run in entry["runs"])
        covariates = entry["covariates"] and np.array(entry["covariates"], float)
        arrays = {name: read_array(entry[name]) for name in ("fc", "sc")}
        return replace(Scan(**entry | arrays), runs=runs, covariates=covariates)

    return [build_scan(entry) for entry in read_json(path.with_suffix(".json"))]


def write_tensors(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write numeric arrays as safetensors."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save({k: np.asarray(v, order="C") for k, v in arrays.items()}))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Read a safetensors file, a format that cannot contain code."""
    try:
        return load_file(require_file(path))
    except SafetensorError as error:
        raise UnusableDataError(
            f"{path} is damaged ({error}). Copy it again, or delete it and train again."
        ) from error


def write_model(path: Path, model: Any) -> None:
    """Write a fitted estimator without pickle.

    Parameters
    ----------
    path : Path
        The `.safetensors` file for its arrays. Its description goes to the JSON sidecar.
    model : Any
        An estimator that `serialize_model` supports.
    """
    arrays, description = serialize_model(model)
    write_json(path.with_suffix(".json"), description)
    write_tensors(path, arrays)


def read_model(path: Path, device: str) -> Any:
    """Read a fitted estimator that `write_model` wrote.

    Parameters
    ----------
    path : Path
        The `.safetensors` file.
    device : str
        The value of `--device`, which may be `auto`.
    """
    description = read_json(path.with_suffix(".json"))
    arrays, torch_device = read_tensors(path), select_device(device)
    try:
        return deserialize_model(arrays, description, torch_device)
    except UnusableDataError as error:
        raise UnusableDataError(f"Cannot load {path}. {error}") from error


def copy_model(source: Path, path: Path) -> None:
    """Copy both files of a saved model."""
    for suffix in (".json", source.suffix):
        with write_atomically(path.with_suffix(suffix)) as temporary_path:
            shutil.copyfile(source.with_suffix(suffix), temporary_path)
