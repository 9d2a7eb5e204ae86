"""One participant: each T1w, then each BOLD run and diffusion scan, then the report."""

import logging
from collections.abc import Sequence
from functools import cache, partial

from bids_app.atlases import Atlas, AtlasSource, load_atlas
from bids_app.errors import ConnectomapError, ExcludedError, UnusableDataError
from bids_app.imaging.anatomy import Anatomy
from bids_app.io.outputs import DerivativeWriter, get_report_path
from bids_app.io.scans import AnatScan, BoldRun, DwiScan
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.reports.participant import write_participant_report
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import load_anatomy, process_anatomy
from bids_app.workflows.participant.scan_jobs import ScanJob

log = logging.getLogger(__name__)


def process_participant(
    participant: str, scan_jobs: Sequence[ScanJob], sources: Sequence[AtlasSource]
) -> None:
    """Process a participant's unfinished scans and write the report.

    Parameters
    ----------
    participant : str
        Participant ID, such as `sub-01`.
    scan_jobs : sequence of ScanJob
        The participant's jobs, with each T1w before the scans that depend on it.
    sources : sequence of AtlasSource
        The requested atlases.

    Raises
    ------
    ConnectomapError
        If any scan fails, after all others have been processed.
    """
    settings = scan_jobs[0].settings
    atlases = [
        load_atlas(source, settings.template, settings.work_directory / "atlases")
        for source in sources
    ]
    get_report_path(settings.output_dir, participant).unlink(missing_ok=True)

    anatomy_jobs = {job.scan.name: job for job in scan_jobs if job.scan.stage == "anat"}

    @cache
    def get_anatomy(name: str) -> Anatomy:
        # After a failed rerun, the stored anatomy has other inputs or settings than requested.
        if not anatomy_jobs[name].has_results():
            raise UnusableDataError(f"The T1w of {name}, which this scan needs, failed.")
        return load_anatomy(DerivativeWriter(settings.output_dir, "anat", name), atlases, settings)

    def process_scan(scan: AnatScan | BoldRun | DwiScan, writer: DerivativeWriter) -> StageResult:
        if isinstance(scan, AnatScan):
            return process_anatomy(scan, atlases, settings, writer)
        anatomy = get_anatomy(scan.anatomy.name) if scan.anatomy else None
        return _process_epi(scan, anatomy, atlases, settings, writer)

    for job in scan_jobs:
        job.clear_failed_rerun()
    errors = [job.run(partial(process_scan, job.scan)) for job in scan_jobs if not job.is_finished]
    write_participant_report(settings.output_dir, participant)
    failures: list[ConnectomapError] = [
        error for error in errors if error and not isinstance(error, ExcludedError)
    ]
    if failures:
        raise type(failures[0])(" ".join(dict.fromkeys(map(str, failures))))


def _process_epi(
    scan: BoldRun | DwiScan,
    anatomy: Anatomy | None,
    atlases: list[Atlas],
    settings: ParticipantSettings,
    writer: DerivativeWriter,
) -> StageResult:
    # Each stage's libraries are slow to import, and many studies have only one modality.
    if isinstance(scan, BoldRun):
        from bids_app.workflows.participant.bold import process_bold

        result = process_bold(scan, anatomy, atlases, settings, writer)
    else:
        from bids_app.workflows.participant.dwi import process_dwi

        result = process_dwi(scan, anatomy, atlases, settings, writer)
    if not scan.anatomy:
        return result
    t1w_check = QCCheck(
        "T1w", QCStatus.PASS, f"The anatomy is that of {scan.anatomy.t1w.path.name}."
    )
    return result | StageResult([t1w_check])
