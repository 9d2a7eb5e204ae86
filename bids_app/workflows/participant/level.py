"""The participant level: select scans, process the unfinished ones, and report failures."""

import logging
import tempfile
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from bids_app.atlases import AtlasSource, find_atlases, load_atlas
from bids_app.errors import ConnectomapError, NothingSelectedError, UnusableDataError, to_user_error
from bids_app.execution.executor import run_jobs
from bids_app.functional.strategies import resolve_confound_groups
from bids_app.io.description import prepare_output_directory, write_atlas
from bids_app.io.discovery.selection import ScanSelection
from bids_app.io.files import lock_directory, remove_stale_files
from bids_app.io.hashing import collect_paths, compute_hash
from bids_app.io.outputs import get_report_path
from bids_app.io.records import read_records
from bids_app.io.scans import UnusedImage
from bids_app.io.unused_images import update_unused_images
from bids_app.reports.methods import write_citation
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.scan_jobs import ScanJob

DEFAULT_ATLAS = "DK82"
# Memory estimate per participant: a 0.7 mm T1w peaks near 2 GB, and 1,500 volumes at
# 2 mm, which are over 1 GB on disk, near 4 GB.
BASE_GB, GB_PER_GB_ON_DISK = 2.5, 3.0

Plan = dict[str, list[ScanJob]]
Failures = dict[str, BaseException]
UnusedImages = dict[str, tuple[UnusedImage, ...]]

log = logging.getLogger(__name__)


def run_participants(settings: ParticipantSettings) -> None:
    """Run the participant level.

    Parameters
    ----------
    settings : ParticipantSettings
        The options of the run.

    Raises
    ------
    ConnectomapError
        If any participant fails, after all others have been processed.
    """
    if settings.reports_only:
        _regenerate_reports(settings)
        return
    resolve_confound_groups(settings.confounds)  # reject an invalid strategy early
    if settings.device == "cuda" and not (settings.use_plugin or settings.dry_run):
        from bids_app.device import select_device

        select_device(settings.device)  # fail once, not for every scan
    sources = _find_atlases(settings)
    plan, unused_images, failures = _build_plan(settings, sources)
    participant_count = len(plan) + len(failures)
    if settings.dry_run:
        _validate_atlases(sources, settings.template)
        failures |= _print_plan(plan, unused_images)
    elif plan:
        failures |= _execute_plan(plan, unused_images, sources, settings)
    _raise_failures(failures, participant_count)


def _find_atlases(settings: ParticipantSettings) -> list[AtlasSource]:
    specs = [str(Path(spec).absolute()) if "." in spec else spec for spec in settings.atlas]
    return find_atlases(specs or [DEFAULT_ATLAS], settings.atlas_space)


def _validate_atlases(sources: Sequence[AtlasSource], template: str) -> None:
    """Load the atlases to detect errors, without writing to the output directory."""
    with tempfile.TemporaryDirectory() as cache_directory:
        for source in sources:
            load_atlas(source, template, Path(cache_directory))


def _build_plan(
    settings: ParticipantSettings, sources: Sequence[AtlasSource]
) -> tuple[Plan, UnusedImages, Failures]:
    selection = ScanSelection.from_settings(settings)
    atlas_keys = {source.name: compute_hash([source.files, source.space]) for source in sources}
    plan: Plan = {}
    unused_images: UnusedImages = {}
    failures: Failures = {}
    for participant in selection.list_participant_ids():
        try:
            inputs = selection.find_scans(participant)
            scan_jobs = [ScanJob(scan, settings, atlas_keys) for scan in inputs.scans]
            finished_count = sum(job.is_finished for job in scan_jobs)
        except Exception as error:  # such as an unreadable directory; continue with the others
            failures[participant] = error
            continue
        log.log(
            logging.DEBUG if scan_jobs else logging.WARNING,
            "%s: %d scans selected, %d finished",
            participant,
            len(scan_jobs),
            finished_count,
        )
        unused_images[participant] = inputs.unused_images
        if scan_jobs:
            plan[participant] = scan_jobs
    if not failures:
        selection.require_matches(
            [job.scan.name for scan_jobs in plan.values() for job in scan_jobs]
        )
    return plan, unused_images, failures


def _print_plan(plan: Plan, unused_images: UnusedImages) -> Failures:
    """Print the planned jobs, and return the errors detected in headers and tables."""
    from bids_app.io.inspection import inspect_scan

    failures: Failures = {}
    for participant, scan_jobs in plan.items():
        for job in scan_jobs:
            try:
                state = "finished" if job.is_finished else "to do"
                summary = inspect_scan(job.scan, job.settings.ignore, job.settings.regress_task)
                print(f"{job}: {state}; {summary}")
            except Exception as error:
                print(f"{job}: {to_user_error(error)}")
                failures.setdefault(participant, error)
    for image in chain.from_iterable(unused_images.values()):
        print(f"{image.path}: not used; {image.reason}")
    return failures


def _execute_plan(
    plan: Plan,
    unused_images: UnusedImages,
    sources: Sequence[AtlasSource],
    settings: ParticipantSettings,
) -> Failures:
    output_directory, start_time = settings.output_dir, time.time()
    prepare_output_directory(settings)
    for source in sources:
        atlas = load_atlas(source, settings.template, settings.work_directory / "atlases")
        write_atlas(output_directory, source.name, source.description, atlas.table, atlas.labels)
    for participant in plan:
        if update_unused_images(output_directory, participant, unused_images[participant]):
            get_report_path(output_directory, participant).unlink(missing_ok=True)
    for image in chain.from_iterable(unused_images.values()):
        log.info("%s: not used; %s", image.path, image.reason)
    jobs = {
        participant: (_process_with_lock, (participant, scan_jobs, sources))
        for participant, scan_jobs in plan.items()
        if any(not job.is_finished or job.reverts_failed_rerun() for job in scan_jobs)
        or not get_report_path(output_directory, participant).exists()
    }
    log.info("Participants: %d to do, %d finished earlier", len(jobs), len(plan) - len(jobs))
    errors = run_jobs(dict(jobs), settings, "Participants", _estimate_memory_gb(plan), isolate=True)
    write_citation(output_directory)
    remove_stale_files(output_directory, before=start_time, recursive=False)
    remove_stale_files(output_directory / "logs", before=start_time)
    log.info(
        "Reports: %s",
        get_report_path(output_directory, next(iter(plan)) if len(plan) == 1 else "sub-*"),
    )
    failures = {
        participant: errors.get(participant) or _check_exclusions(scan_jobs)
        for participant, scan_jobs in plan.items()
    }
    return {participant: error for participant, error in failures.items() if error}


def _estimate_memory_gb(plan: Plan) -> float:
    scans = (job.scan for scan_jobs in plan.values() for job in scan_jobs)
    sizes = (sum(path.stat().st_size for path in collect_paths(scan)) for scan in scans)
    return BASE_GB + GB_PER_GB_ON_DISK * max(sizes) / 2**30


def _process_with_lock(
    participant: str, scan_jobs: Sequence[ScanJob], sources: Sequence[AtlasSource]
) -> None:
    # Imported here so that only workers import torch.
    from bids_app.workflows.participant.pipeline import process_participant

    directory = scan_jobs[0].settings.output_dir / participant
    with lock_directory(directory / "log"):  # two jobs may have selected the same participant
        remove_stale_files(directory, before=time.time())
        process_participant(participant, scan_jobs, sources)


def _check_exclusions(scan_jobs: Sequence[ScanJob]) -> ConnectomapError | None:
    """Return an error if all runs of a participant were excluded; else log each exclusion."""
    exclusions = [job.find_exclusion() for job in scan_jobs if job.scan.stage != "anat"]
    reasons = [
        f"{record.name} was excluded. {record.result.failure_reason}"
        for record in filter(None, exclusions)
    ]
    if reasons and len(reasons) == len(exclusions):
        return UnusableDataError(" ".join(reasons))
    for reason in reasons:
        log.warning(reason)
    return None


def _regenerate_reports(settings: ParticipantSettings) -> None:
    from bids_app.reports.participant import write_participant_report

    output_directory = settings.output_dir
    patterns = [f"sub-{label}" for label in settings.participant_label] or ["sub-*"]
    participants_by_pattern = {
        pattern: {record.participant for record in read_records(output_directory, pattern)}
        for pattern in patterns
    }
    if missing := [pattern for pattern in patterns if not participants_by_pattern[pattern]]:
        raise NothingSelectedError(
            f"{output_directory} has no results of {', '.join(missing)}. "
            "Run without --reports-only first."
        )
    for participant in sorted(set().union(*participants_by_pattern.values())):
        if settings.dry_run:
            print(
                f"{participant}: would regenerate {get_report_path(output_directory, participant)}"
            )
        else:
            log.info("Report: %s", write_participant_report(output_directory, participant))
    if not settings.dry_run:
        write_citation(output_directory)


def _raise_failures(failures: Failures, participant_count: int) -> None:
    """Raise one error that lists all failures.

    It has their class if all participants failed with the same class, else the base class.
    """
    if not failures:
        return
    for participant, error in failures.items():
        log.debug("%s: traceback:", participant, exc_info=error)
    errors = {participant: to_user_error(error) for participant, error in sorted(failures.items())}
    error_classes = {type(error) for error in errors.values()}
    error_class = (
        error_classes.pop()
        if len(error_classes) == 1 and len(errors) == participant_count
        else ConnectomapError
    )
    lines = (f"  {participant}: {error}" for participant, error in errors.items())
    raise error_class(
        "\n".join([f"{len(errors)} of {participant_count} participants failed.", *lines])
    )
