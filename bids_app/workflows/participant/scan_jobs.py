"""One scan's job: its cache key, its execution, and its provenance record."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from bids_app import __version__
from bids_app.errors import ConnectomapError, ExcludedError, UnusableDataError, to_user_error
from bids_app.io.commits import commit_results
from bids_app.io.description import get_software_versions
from bids_app.io.files import create_staging_directory
from bids_app.io.hashing import collect_paths, compute_hash
from bids_app.io.outputs import DerivativeWriter
from bids_app.io.records import (
    ProvenanceRecord,
    RecordStatus,
    get_record_path,
    read_record,
    write_record,
)
from bids_app.io.scans import Scan
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.settings import ParticipantSettings, Stage

# Increment a stage's version whenever its results change. Its scans are then processed again, and
# the group level does not mix them with earlier ones. Every stage depends on `anat`.
ALGORITHM_VERSIONS: dict[Stage, int] = {"anat": 3, "func": 4, "dwi": 4}
STAGES_BY_SAVED_OUTPUT = {"bold": ("func",), "preproc": ("func", "dwi"), "tractogram": ("dwi",)}
UNFINISHED_MESSAGE = "The run was stopped before this scan was finished. Run it again."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScanJob:
    """A scan and its requested outputs. `atlas_keys` has the hash of each atlas's files."""

    scan: Scan
    settings: ParticipantSettings
    atlas_keys: dict[str, str]

    def __str__(self) -> str:
        return f"{self.scan.name} ({self.scan.stage})"

    @cached_property
    def request(self) -> ProvenanceRecord:
        """The record of this job before it has finished."""
        stage = self.scan.stage
        return ProvenanceRecord(
            stage=stage,
            name=self.scan.name,
            status="failed",
            input_hash=compute_hash(self.scan),
            settings_hash=compute_hash(self.settings.get_stage_options(stage)),
            algorithm_versions={name: ALGORITHM_VERSIONS[name] for name in ("anat", stage)},
            result=_describe_failure(UNFINISHED_MESSAGE),
            settings=self.settings.get_stage_options(stage),
            atlases=list(self.atlas_keys),
            atlas_keys=self.atlas_keys,
            saved=sorted(
                {name for name in self.settings.save if stage in STAGES_BY_SAVED_OUTPUT[name]}
            ),
            sources=[self._remove_directories(str(path)) for path in collect_paths(self.scan)],
            outputs=[],
            software={},
            seconds=0,
        )

    def read_record(self) -> ProvenanceRecord | None:
        """Read the scan's stored record, if it has one."""
        path = get_record_path(self.settings.output_dir, self.scan.stage, self.scan.name)
        return read_record(path) if path.exists() else None

    def has_results(self) -> bool:
        """Return whether every requested output exists and is up to date."""
        stored_record = self.read_record()
        return self._is_covered_by(*(stored_record.results if stored_record else ()))

    def find_exclusion(self) -> ProvenanceRecord | None:
        """Return the record of an identical earlier request that excluded the scan, if any."""
        stored_record = self.read_record()
        latest = stored_record and (stored_record.failed_rerun or stored_record)
        is_excluded = latest and latest.status == "excluded" and self._is_covered_by(latest)
        return latest if is_excluded else None

    @property
    def is_finished(self) -> bool:
        """Whether running the job again would give the stored result."""
        return self.has_results() or self.find_exclusion() is not None

    def reverts_failed_rerun(self) -> bool:
        """Return whether this job requests the earlier results that a failed rerun preserved."""
        stored_record = self.read_record()
        rerun_atlases = (
            stored_record.failed_rerun.atlases
            if stored_record and stored_record.failed_rerun
            else []
        )
        return not self.atlas_keys.keys().isdisjoint(rerun_atlases) and self.has_results()

    def clear_failed_rerun(self) -> None:
        """Remove the record's `failed_rerun` if this job reverts it."""
        if self.reverts_failed_rerun() and (stored_record := self.read_record()):
            write_record(self.settings.output_dir, replace(stored_record, failed_rerun=None))

    def run(self, process: Callable[[DerivativeWriter], StageResult]) -> ConnectomapError | None:
        """Process the scan and record the result. Return the error if there is no new result.

        Outputs are staged, and replace earlier ones only after the whole scan has succeeded.
        """
        root, start_time = self.settings.output_dir, time.monotonic()
        record = replace(self.request, software=get_software_versions())
        provenance = {
            "Sources": record.sources,
            "Settings": record.settings,
            "SoftwareVersion": __version__,
        }
        self._record_failure(record)  # remains if the process is killed
        log.info("%s: started", self)
        with create_staging_directory(root / record.participant / "log") as staging_directory:
            writer = DerivativeWriter(staging_directory, record.stage, record.name, provenance)
            result, error = self._try_processing(process, writer)
            record = replace(record, result=result, seconds=round(time.monotonic() - start_time, 2))
            if error is None:
                record = commit_results(root, record, writer)
            else:
                status: RecordStatus = "excluded" if isinstance(error, ExcludedError) else "failed"
                record = replace(record, status=status)
                if self._record_failure(record):
                    log.warning("%s: the results of an earlier run are kept. %s", self, error)
        log.info("%s: %s in %.1f s", self, record.status, record.seconds)
        return error

    def _record_failure(self, record: ProvenanceRecord) -> bool:
        """Store an unsuccessful run; return whether the scan has results of an earlier one."""
        root, stored_record = self.settings.output_dir, self.read_record()
        if stored_record and stored_record.results:
            write_record(root, replace(stored_record, failed_rerun=record))
            return True
        get_record_path(root, record.stage, record.name).with_suffix(".npz").unlink(missing_ok=True)
        write_record(root, record)
        return False

    def _is_covered_by(self, *records: ProvenanceRecord) -> bool:
        """Return whether the up-to-date `records` contain every requested atlas and saved file."""
        request, root = self.request, self.settings.output_dir
        current = [
            record
            for record in records
            if record.input_hash == request.input_hash
            and record.settings_hash == request.settings_hash
            and record.algorithm_versions == request.algorithm_versions
            and all((root / path).exists() for path in record.outputs)
        ]
        atlases = {item for record in current for item in record.atlas_keys.items()}
        saved = {name for record in current for name in record.saved}
        # The newest run wrote the files that all atlases share, such as the transforms.
        is_newest_current = bool(current) and current[0] is records[0]
        return (
            is_newest_current
            and atlases >= {*self.atlas_keys.items()}
            and saved >= {*request.saved}
        )

    def _try_processing(
        self, process: Callable[[DerivativeWriter], StageResult], writer: DerivativeWriter
    ) -> tuple[StageResult, ConnectomapError | None]:
        try:
            result = process(writer)
        except Exception as exception:
            log.debug("%s: traceback:", self, exc_info=True)
            error = to_user_error(exception)
            return _describe_failure(self._remove_directories(str(error))), error
        reason = result.failure_reason
        message = f"{collect_paths(self.scan)[0]}: {reason} See the participant's report."
        return result, UnusableDataError(message) if reason else None

    def _remove_directories(self, text: str) -> str:
        """Make paths relative to their dataset, since results are shared and moved."""
        roots = [self.settings.bids_dir, self.settings.output_dir, *self.settings.derivatives]
        for root in sorted(map(str, roots), key=len, reverse=True):
            text = text.replace(f"{root}/", "").replace(root, Path(root).name)
        return text


def _describe_failure(reason: str) -> StageResult:
    return StageResult([QCCheck("Processing", QCStatus.FAIL, reason)])
