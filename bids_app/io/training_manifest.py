"""The contents of `models/training.json`: what `--apply` needs besides the saved models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from bids_app.io.migrations import migrate_training_manifest
from bids_app.models.schemas import check_fields

# Stored key to attribute. Attributes can be renamed freely.
_TASK_FIELDS = {
    "models": "models",
    "references": "references",
    "folds": "n_folds",
    "held_out": "held_out_folds",
}
_MANIFEST_FIELDS = {
    "maps": "has_maps",
    "methods": "bold_methods",
    "covariates": "covariate_types",
    "design": "design_columns",
    "adjust": "adjust",
    "confounds": "confounds",
    "site_column": "site_column",
    "tasks": "tasks",
}


@dataclass(frozen=True)
class SavedTask:
    """The models saved for one task. `held_out_folds` maps a scan's hash to its test fold."""

    models: list[str]
    references: list[str]
    n_folds: int
    held_out_folds: dict[str, int]


@dataclass(frozen=True)
class TrainingManifest:
    """The saved models of an analysis, and how their training data were prepared.

    Attributes
    ----------
    has_maps : bool
        Whether a BEBOP network is saved.
    bold_methods : dict
        The processing settings of the training scans.
    covariate_types : dict
        "classes" or "numbers" for each covariate.
    design_columns : list of str
        The columns of the nuisance design matrix, in the order of `Scan.covariates`.
    adjust : str or None
        The value of `--adjust`; None for an analysis of 0.2.1 or earlier.
    confounds : sequence of str
        The confounds that were adjusted for.
    site_column : str or None
        The phenotype that identifies the site.
    tasks : dict of SavedTask
        By task name.
    """

    has_maps: bool
    bold_methods: dict[str, Any]
    covariate_types: dict[str, Any]
    design_columns: list[str]
    adjust: str | None
    confounds: Sequence[str]
    site_column: str | None
    tasks: dict[str, SavedTask]

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        tasks = {name: _encode_fields(task, _TASK_FIELDS) for name, task in self.tasks.items()}
        return _encode_fields(self, _MANIFEST_FIELDS) | {"tasks": tasks}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Parse the stored form. Raise `ValueError` if a field is unknown or missing."""
        values = _decode_fields(migrate_training_manifest(stored), _MANIFEST_FIELDS)
        values["tasks"] = {
            name: SavedTask(**_decode_fields(task, _TASK_FIELDS))
            for name, task in values["tasks"].items()
        }
        return cls(**values)


def _encode_fields(instance: Any, mapping: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for key, attribute in mapping.items()}


def _decode_fields(stored: dict[str, Any], mapping: dict[str, str]) -> dict[str, Any]:
    check_fields("training", stored, mapping)
    return {mapping[key]: value for key, value in stored.items()}
