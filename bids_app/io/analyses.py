"""The directory of one group analysis: its file names, writer and reader."""

import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from bids_app.errors import MissingInputError, OutputError, UnusableDataError, UsageError
from bids_app.imaging.volume import Volume
from bids_app.io.files import (
    TEMPORARY_PREFIX,
    read_arrays,
    read_json,
    write_arrays,
    write_atomically,
    write_json,
)
from bids_app.io.outputs import get_sidecar_path, read_versioned_json, write_versioned_json
from bids_app.io.tables import read_derivative_table, write_matrix, write_table
from bids_app.io.training_manifest import TrainingManifest

SUMMARY_FILE = "analysis.json"
TRAINING_FILE = "models/training.json"
MAX_LABEL_LENGTH = 100  # file systems limit a name to 255 bytes
# Columns of user-defined labels, which are read as text even if they look numeric.
TEXT_COLUMNS = (
    *("participant_id", "session_id", "name", "class", "against", "region", "from", "to"),
    *("network", "network_a", "network_b", "region_a", "region_b"),
    *("site", "interaction_class"),
)
# Files that the report writes after the summary has listed the analysis's contents.
REPORT_FILES = ("report.html", "figures", "CITATION.md", "CITATION.bib", ".methods.json")

log = logging.getLogger(__name__)


def sanitize_filename(text: str) -> str:
    """Replace the characters of `text` that are unsafe in a file name with hyphens."""
    return re.sub(r"[^\w+]+", "-", text).strip("-")[:MAX_LABEL_LENGTH] or "unnamed"


def get_analysis_path(root: Path, label: str | None, target: str | None) -> Path:
    """Return the directory of a group analysis.

    Parameters
    ----------
    root : Path
        The output directory.
    label : str or None
        The value of `--analysis-label`, which names the directory.
    target : str or None
        The target column, which names it if `label` is None. The default is `unsupervised`.
    """
    if label is not None and not re.fullmatch(rf"\w[\w .+-]{{0,{MAX_LABEL_LENGTH - 1}}}", label):
        raise UsageError(
            f"--analysis-label {label!r} is not safe as a directory name. Use up to "
            f"{MAX_LABEL_LENGTH} letters, digits, hyphens and underscores, such as "
            f"{sanitize_filename(label)}."
        )
    path = root / "group" / (label or sanitize_filename(target or "unsupervised"))
    if path.suffix in (".tsv", ".json", ".npz"):
        raise UsageError(
            f"--analysis-label {label} is the name of a file. Remove the extension {path.suffix}."
        )
    return path


def find_analyses(root: Path) -> list[Path]:
    """Return the directories of the finished analyses in the output directory `root`."""
    return sorted(path.parent for path in root.glob(f"group/[!.]*/{SUMMARY_FILE}"))


@dataclass(frozen=True)
class AnalysisDirectory:
    """Reader and writer of the files of one group analysis.

    Tables, arrays and models are named without their extension, as in `read_table("scores")`.

    Parameters
    ----------
    path : Path
        The directory, `OUTPUT_DIR/group/<label>`.
    provenance : dict, optional
        Settings and sources, which are added to every sidecar.
    """

    path: Path
    provenance: dict[str, Any] = field(default_factory=dict)

    def write_summary(self, summary: dict[str, Any]) -> None:
        """Write `analysis.json`."""
        write_versioned_json(self.path / SUMMARY_FILE, summary)

    def read_summary(self) -> dict[str, Any]:
        """Read `analysis.json`."""
        if not (self.path / SUMMARY_FILE).is_file():
            raise MissingInputError(
                f"{self.path} contains no finished analysis: it has no {SUMMARY_FILE}. Specify a "
                "subdirectory of OUTPUT_DIR/group."
            )
        return read_versioned_json(self.path / SUMMARY_FILE)

    def write_table(self, name: str, table: pd.DataFrame, description: str) -> None:
        """Write a table without its index, and its sidecar."""
        write_table(self._register_output(f"{name}.tsv", {"Description": description}), table)

    def read_table(self, name: str) -> pd.DataFrame | None:
        """Read a table, or return None if it is absent. IDs, regions and classes remain text."""
        path = self.path / f"{name}.tsv"
        if not path.is_file():
            return None
        classes = ("truth", "prediction") if self._read_optional_summary().get("classes") else ()
        labels = ("variable", "level", "group") if name == "demographics" else ()
        return read_derivative_table(path, TEXT_COLUMNS + classes + labels)

    def require_table(self, name: str) -> pd.DataFrame:
        """Read a table that every finished analysis has."""
        if (table := self.read_table(name)) is None:
            raise MissingInputError(f"{self.path} has no {name}.tsv. Restore it, or train again.")
        return table

    def copy_table_to_group(self, name: str) -> None:
        """Copy a table and its sidecar to `group/`, or remove them there if it is absent."""
        table_path = self.path / f"{name}.tsv"
        for path in (table_path, get_sidecar_path(table_path)):
            if path.is_file():
                with write_atomically(self.path.parent / path.name) as temporary_path:
                    shutil.copyfile(path, temporary_path)
            else:
                (self.path.parent / path.name).unlink(missing_ok=True)

    def write_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        """Write named arrays."""
        write_arrays(self.path / f"{name}.npz", arrays)

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Read named arrays; the result is empty if the file is absent."""
        path = self.path / f"{name}.npz"
        return read_arrays(path) if path.is_file() else {}

    def write_map(
        self,
        run: str,
        atlas: str,
        stat: str,
        matrix: np.ndarray,
        names: Sequence[str],
        description: str,
    ) -> None:
        """Write one scan's matrix to `maps/`.

        Parameters
        ----------
        run : str
            The scan's entities, such as `sub-01_ses-1`.
        atlas, stat : str
            Labels of the `atlas` and `stat` entities.
        matrix : ndarray of shape (n_regions, n_regions)
            The values.
        names : sequence of str
            Region names.
        description : str
            `Description` of the sidecar.
        """
        name = f"maps/{run}_atlas-{atlas}_stat-{stat}_relmat.tsv"
        write_matrix(self._register_output(name, {"Description": description}), matrix, names)

    def write_saliency_map(self, label: str, volume: Volume, name: str) -> None:
        """Write the saliency image of the class `name`; `label` is its sanitized form."""
        from bids_app.io.images import write_volume

        metadata = {"Description": "Mean out-of-fold saliency of each region.", "Class": name}
        write_volume(self._register_output(f"saliency_class-{label}.nii.gz", metadata), volume)

    def get_model_path(self, name: str, task: str | None = None, fold: int = 0) -> Path:
        """Return the path of a model's arrays; with `task`, that of its zero-based `fold`."""
        entities = f"_task-{task}_fold-{fold + 1}" if task else ""
        return self.path / "models" / f"{name}{entities}.safetensors"

    def write_training(self, training: TrainingManifest) -> None:
        """Write the manifest of the saved models and their training data."""
        write_versioned_json(self.path / TRAINING_FILE, training.to_dict())

    def has_models(self) -> bool:
        """Return whether the analysis saved any trained model."""
        return (self.path / TRAINING_FILE).is_file()

    def read_training(self) -> TrainingManifest:
        """Read the manifest of the saved models and their training data."""
        if not self.has_models():
            raise MissingInputError(
                f"{self.path} contains no saved model. Specify an analysis that trained a model."
            )
        try:
            return TrainingManifest.from_dict(read_versioned_json(self.path / TRAINING_FILE))
        except ValueError as error:
            raise UnusableDataError(
                f"{self.path / TRAINING_FILE} is damaged ({error}). Copy it again, or train again."
            ) from error

    def is_current(self, key: str) -> bool:
        """Return whether the analysis has the cache key `key` and all of its files exist."""
        summary = self._read_optional_summary()
        return summary.get("key") == key and set(summary["files"]) <= set(self.list_contents())

    def list_contents(self) -> list[str]:
        """Return the relative paths of the top-level entries, the models and the statistics."""
        paths = [
            path for name in ("*", "models/*", "statistics/*") for path in self.path.glob(name)
        ]
        return sorted(path.relative_to(self.path).as_posix() for path in paths)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold an exclusive lock on the analysis until the block or the process ends."""
        try:
            with FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0):
                yield
        except Timeout as error:
            raise OutputError(
                f"Another run is writing {self.path}. Wait for it to finish, or use another "
                "--analysis-label."
            ) from error

    @contextmanager
    def replace_atomically(self, key: str) -> Iterator["AnalysisDirectory"]:
        """Yield an empty analysis that replaces this one if the block completes.

        A previous analysis with a different `key` is moved to a numbered label, with its models.
        Files that the user added are copied to the new analysis.
        """
        staging_directory, backup = (
            self.path.with_name(f"{TEMPORARY_PREFIX}{state}-{self.path.name}")
            for state in ("new", "old")
        )

        def remove_temporary_directories() -> None:
            if backup.exists() and not self.path.exists():  # killed between the two renames
                backup.rename(self.path)
            for directory in (staging_directory, backup):
                shutil.rmtree(directory, ignore_errors=True)

        remove_temporary_directories()
        previous_summary = self._read_optional_summary()
        if self.list_contents() and not previous_summary:
            raise UsageError(
                f"{self.path} contains files but no analysis. Move them, or use another "
                "--analysis-label."
            )
        try:
            yield replace(self, path=staging_directory)
            if self.path.exists():
                self._copy_user_files(staging_directory)
                if previous_summary and previous_summary.get("key") != key:
                    self._move_to_numbered_label()
                else:
                    self.path.rename(backup)
            staging_directory.rename(self.path)
        finally:
            remove_temporary_directories()

    def _move_to_numbered_label(self) -> None:
        """Rename the analysis `<label>-<n>`, with a higher n than any label in use or locked."""
        pattern = re.compile(rf"\.?{re.escape(self.path.name)}-(\d+)(\.lock)?", re.IGNORECASE)
        matches = (pattern.fullmatch(path.name) for path in self.path.parent.iterdir())
        number = 1 + max((int(match[1]) for match in matches if match), default=0)
        destination = self.path.rename(self.path.with_name(f"{self.path.name}-{number}"))
        log.warning(
            "The previous analysis %s had different inputs or options, and is kept as %s.",
            self.path.name,
            destination,
        )

    def _read_optional_summary(self) -> dict[str, Any]:
        return read_json(self.path / SUMMARY_FILE) if (self.path / SUMMARY_FILE).exists() else {}

    def _copy_user_files(self, staging_directory: Path) -> None:
        generated_names = {
            *self._read_optional_summary().get("files", ()),
            *REPORT_FILES,
            *AnalysisDirectory(staging_directory).list_contents(),
        }

        def get_ignored_names(directory: str, _: list[str]) -> set[str]:
            return generated_names if Path(directory) == self.path else set()

        shutil.copytree(
            self.path,
            staging_directory,
            symlinks=True,
            ignore=get_ignored_names,
            dirs_exist_ok=True,
        )

    def _register_output(self, name: str, metadata: dict[str, Any]) -> Path:
        write_json(get_sidecar_path(self.path / name), metadata | self.provenance)
        return self.path / name
