"""The provenance record of each scan and stage, and its stored schema."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from bids_app.errors import UnusableDataError
from bids_app.io.files import read_arrays, read_json, write_arrays, write_json
from bids_app.io.migrations import migrate_record_v1
from bids_app.io.names import get_participant_id
from bids_app.io.outputs import check_format_version
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.settings import STAGES, Stage

RecordStatus = Literal["done", "excluded", "failed"]

RECORD_FORMAT_VERSION = 2
# The stored keys. A change to them needs a new format version and a migration.
PLAIN_KEYS = (  # each holds the attribute of that name, unchanged
    *("stage", "name", "status", "input_hash", "settings_hash", "algorithm_versions", "settings"),
    *("atlases", "atlas_keys", "saved", "sources", "outputs", "software", "seconds"),
)
RECORD_KEYS = (*PLAIN_KEYS, "outcome", "retained", "failed_rerun")
OUTCOME_KEYS = ("checks", "metrics", "steps")
CHECK_KEYS = ("name", "verdict", "reason")


@dataclass(frozen=True, kw_only=True)
class ProvenanceRecord:
    """The provenance of one scan's results.

    Attributes
    ----------
    input_hash, settings_hash, algorithm_versions
        Together, the cache key. `input_hash` is None in a record of format 1.
        `algorithm_versions` maps each stage that the results depend on to its version.
    outputs
        Paths relative to the output directory; empty unless `status` is `done`.
    software, atlas_keys
        The version of each package, and the hash of each atlas's files.
    saved
        The values of `--save` that apply to this stage.
    retained
        Records of earlier runs, newest first, reduced to the outputs that no later run replaced.
    failed_rerun
        The record of a later run that failed or was excluded, and so replaced nothing.
    """

    stage: Stage
    name: str
    status: RecordStatus
    result: StageResult
    settings: dict[str, Any]
    atlases: list[str]
    sources: list[str]
    outputs: list[str]
    software: dict[str, str]
    seconds: float
    input_hash: str | None = None
    settings_hash: str | None = None
    algorithm_versions: dict[str, int] = field(default_factory=dict)
    atlas_keys: dict[str, str] = field(default_factory=dict)
    saved: list[str] = field(default_factory=list)
    retained: tuple["ProvenanceRecord", ...] = ()
    failed_rerun: "ProvenanceRecord | None" = None

    @property
    def participant(self) -> str:
        """The participant ID, with its `sub-` prefix."""
        return get_participant_id(self.name)

    @property
    def results(self) -> tuple["ProvenanceRecord", ...]:
        """The records of all runs that have outputs on disk, newest first."""
        return (self, *self.retained) if self.status == "done" else self.retained

    def get_results(self, atlas: str) -> "ProvenanceRecord":
        """Return the record of the run that produced the results on `atlas`, or else this one.

        Its `failed_rerun` is set only if that rerun requested `atlas`. Case is ignored.
        """

        def has_atlas(record: ProvenanceRecord) -> bool:
            return atlas.lower() in map(str.lower, record.atlases)

        rerun = self.failed_rerun if self.failed_rerun and has_atlas(self.failed_rerun) else None
        return replace(next(filter(has_atlas, self.results), self), failed_rerun=rerun)

    def list_retained(
        self, later: "ProvenanceRecord", replaced: Collection[str]
    ) -> tuple["ProvenanceRecord", ...]:
        """Return the results that remain after the run `later` has replaced these output paths."""
        reduced = (
            replace(
                record,
                outputs=[path for path in record.outputs if path not in replaced],
                atlases=[name for name in record.atlases if name not in later.atlases],
                atlas_keys={k: v for k, v in record.atlas_keys.items() if k not in later.atlases},
                saved=[name for name in record.saved if name not in later.saved],
                retained=(),
                failed_rerun=None,
            )
            for record in self.results
        )
        return tuple(record for record in reduced if record.outputs)


def get_record_path(root: Path, stage: Stage, name: str) -> Path:
    """Return the path of a scan's record. Its plot data has the same stem, with `.npz`."""
    return root / get_participant_id(name) / "log" / f"{name}_{stage}.json"


def write_record(root: Path, record: ProvenanceRecord) -> None:
    """Write a record. The stored plot data is replaced only if the record carries any."""
    path = get_record_path(root, record.stage, record.name)
    if record.result.plot_data or not path.with_suffix(".npz").exists():
        write_arrays(path.with_suffix(".npz"), record.result.plot_data)
    write_json(path, {"format_version": RECORD_FORMAT_VERSION} | _encode_record(record))


def read_record(path: Path) -> ProvenanceRecord:
    """Read a record of any released format, without its plot data."""
    content = read_json(path)
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    check_format_version(path, version, RECORD_FORMAT_VERSION)
    try:
        return _decode_record(migrate_record_v1(content) if version == 1 else content)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"missing field {error}" if isinstance(error, KeyError) else error
        raise UnusableDataError(
            f"{path} is not a valid record: {cause}. Restore the file, or delete it and run the "
            "participant level again."
        ) from error


def iterate_record_paths(root: Path, participant: str = "sub-*") -> Iterator[Path]:
    """Yield the paths of the records of one participant, or of all."""
    # Python 3.12 would list all of `root` even for a plain name, and so for each of thousands.
    directories = root.glob(participant) if "*" in participant else [root / participant]
    return (path for directory in directories for path in (directory / "log").glob("sub-*.json"))


def read_records(root: Path, participant: str = "sub-*") -> list[ProvenanceRecord]:
    """Read provenance records, without their plot data.

    Parameters
    ----------
    root : Path
        The output directory.
    participant : str, optional
        A participant ID or a glob pattern; by default, all participants.

    Returns
    -------
    list of ProvenanceRecord
        Sorted by participant, stage and name.
    """
    records = map(read_record, iterate_record_paths(root, participant))
    return sorted(records, key=lambda r: (r.participant, STAGES.index(r.stage), r.name))


def read_plot_data(root: Path, record: ProvenanceRecord) -> dict[str, np.ndarray]:
    """Read the arrays that the report plots for one scan."""
    return read_arrays(get_record_path(root, record.stage, record.name).with_suffix(".npz"))


def _encode_record(record: ProvenanceRecord) -> dict[str, Any]:
    result = record.result
    checks = [{"name": c.name, "verdict": c.status, "reason": c.reason} for c in result.checks]
    return {key: getattr(record, key) for key in PLAIN_KEYS} | {
        "outcome": {"checks": checks, "metrics": result.metrics, "steps": result.steps},
        "retained": list(map(_encode_record, record.retained)),
        "failed_rerun": record.failed_rerun and _encode_record(record.failed_rerun),
    }


def _decode_record(content: dict[str, Any]) -> ProvenanceRecord:
    _validate_keys(content, RECORD_KEYS)
    if content["stage"] not in STAGES or content["status"] not in get_args(RecordStatus):
        raise ValueError(f"stage is {content['stage']!r} and status is {content['status']!r}")
    return ProvenanceRecord(
        **{key: content[key] for key in PLAIN_KEYS},
        result=_decode_result(content["outcome"]),
        retained=tuple(map(_decode_record, content["retained"])),
        failed_rerun=content["failed_rerun"] and _decode_record(content["failed_rerun"]),
    )


def _decode_result(content: dict[str, Any]) -> StageResult:
    _validate_keys(content, OUTCOME_KEYS)
    for check in content["checks"]:
        _validate_keys(check, CHECK_KEYS)
    checks = [QCCheck(c["name"], QCStatus(c["verdict"]), c["reason"]) for c in content["checks"]]
    metrics = {name: np.nan if v is None else v for name, v in content["metrics"].items()}
    return StageResult(checks, metrics, content["steps"])


def _validate_keys(content: dict[str, Any], expected: tuple[str, ...]) -> None:
    if missing := set(expected) - content.keys():
        raise ValueError(f"missing field {min(missing)!r}")
    if unknown := content.keys() - set(expected):
        raise ValueError(f"unknown field {min(unknown)!r}")
