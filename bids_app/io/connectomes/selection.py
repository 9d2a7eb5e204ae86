"""Selection of the runs of a group analysis, with the reason for each exclusion."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bids_app.errors import NothingSelectedError, UnusableDataError, UsageError
from bids_app.io.connectomes.consistency import (
    get_shared_methods,
    require_single_task,
    select_run_versions,
)
from bids_app.io.connectomes.reruns import find_outdated_runs
from bids_app.io.connectomes.runs import (
    AUTO_SC_MEASURES,
    SC_MEASURES,
    RunFiles,
    StageRunKey,
    drop_concatenations,
    find_runs,
    list_dataset_roots,
)
from bids_app.io.description import PIPELINE_NAME, get_pipeline_name
from bids_app.io.names import build_name, get_participant_id, parse_name
from bids_app.io.records import ProvenanceRecord, read_records
from bids_app.settings import GroupSettings

# Entities of a preprocessed image that a filter may specify and a connectome's name may omit.
OPTIONAL_ENTITIES = ("space", "res", "den", "desc", "echo", "part")
FILE_ENTITIES = ("datatype", "suffix", "extension")
RunFilter = Callable[[str, str, Path | None], bool]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSelection:
    """The runs of a group analysis.

    Attributes
    ----------
    roots, participants
        The datasets and participant IDs that were searched.
    atlas, runs
        The selected atlas, and the runs to read on it.
    methods
        The processing settings of each stage, which are the same for all runs.
    records, exclusion_reasons
        By stage and name: connectomap's records, and the reason for each excluded run.
    """

    roots: list[Path]
    participants: list[str]
    atlas: str
    runs: list[RunFiles]
    methods: dict[str, dict[str, Any]]
    records: dict[StageRunKey, ProvenanceRecord]
    exclusion_reasons: dict[StageRunKey, str]

    @property
    def pipelines(self) -> list[str]:
        """The names of the pipelines that made the runs."""
        return sorted({method["pipeline"] or "unnamed" for method in self.methods.values()})

    @property
    def sc_measure(self) -> str | None:
        """The value of `--sc-measure` that the SC corresponds to; None without SC."""
        return next((SC_MEASURES[run.measure] for run in self.runs if run.stage == "dwi"), None)


def select_runs(settings: GroupSettings, atlas: str | None) -> RunSelection:
    """Select one version of each run that matches the options.

    Parameters
    ----------
    settings : GroupSettings
        The input directories and selection options.
    atlas : str or None
        Atlas name, matched regardless of case. None requires that only one atlas is available.
    """
    roots = list_dataset_roots([settings.output_dir, settings.bids_dir, *settings.derivatives])
    participants = _list_participants(roots, settings.participant_label)
    candidates, records, reasons = _scan_datasets(roots, participants, _build_run_filter(settings))
    if not candidates and not records and not reasons:
        raise NothingSelectedError(
            f"No connectome matches the selection in {', '.join(map(str, roots))}. Run the "
            "participant level first, specify other pipelines' outputs with --derivatives, or "
            "check --session-label, --task-id and --bids-filter-file."
        )
    atlas = _select_atlas(candidates, atlas, is_saved=bool(settings.apply))
    reasons |= {run.key: f"It has no connectome on the atlas {atlas}." for run in candidates}
    excluded = _match_excluded_runs(settings.exclude, list(reasons))
    reasons |= dict.fromkeys(excluded, "Left out by --exclude.")

    runs = [run for run in candidates if run.atlas.lower() == atlas.lower()]
    runs = [run for run in runs if run.key not in excluded]
    no_sc_reason = f"It has no SC for --sc-measure {settings.sc_measure}."
    reasons |= {run.key: no_sc_reason for run in runs if run.stage == "dwi"}
    runs = select_run_versions(_select_sc_measure(runs, settings))
    run_records = {run.key: run.record for run in runs if run.record}
    records = {key: record.get_results(atlas) for key, record in records.items()} | run_records
    outdated = find_outdated_runs(run_records)
    reasons |= outdated
    runs = [run for run in runs if run.key not in outdated]
    require_single_task(runs, settings.task_id)
    for run in runs:
        del reasons[run.key]
    methods = get_shared_methods(runs)
    return RunSelection(roots, participants, atlas, runs, methods, records, reasons)


def get_failure_reason(record: ProvenanceRecord) -> str:
    """Return the reasons of a record's failed checks and warnings."""
    checks = record.result.checks
    return " ".join(check.reason for check in checks if check.status in ("check", "fail"))


def _scan_datasets(
    roots: list[Path], participants: list[str], is_selected: RunFilter
) -> tuple[list[RunFiles], dict[StageRunKey, ProvenanceRecord], dict[StageRunKey, str]]:
    """Return the selected finished runs, their records, and provisional exclusion reasons."""
    candidates: list[RunFiles] = []
    records: dict[StageRunKey, ProvenanceRecord] = {}
    reasons: dict[StageRunKey, str] = {}
    for root in reversed(roots):
        runs = find_runs(root, participants)
        is_connectomap_output = get_pipeline_name(root) == PIPELINE_NAME
        runs = runs if is_connectomap_output else drop_concatenations(runs)
        runs = [run for run in runs if is_selected(run.stage, run.name, run.path)]
        if is_connectomap_output:
            dataset_records: dict[StageRunKey, ProvenanceRecord] = {
                (record.stage, record.name): record
                for participant in participants
                for record in read_records(root, participant)
                if is_selected(record.stage, record.name, None)
            }
            reasons |= {run.key: "Its processing did not finish." for run in runs}
            runs = list(_iterate_finished_runs(runs, dataset_records))
            records |= dataset_records
        candidates = runs + candidates
    for key, record in records.items():
        if record.status != "done":
            reasons[key] = get_failure_reason(record) or f"Its status is {record.status}."
        elif record.stage != "anat":
            reasons[key] = "The files of its connectome are missing."
    return candidates, records, reasons


def _list_participants(roots: list[Path], labels: tuple[str, ...]) -> list[str]:
    if not labels:
        return sorted({path.name for root in roots for path in root.glob("sub-*/")})
    participants = sorted(f"sub-{label}" for label in labels)
    unknown = [name for name in participants if not any((r / name).is_dir() for r in roots)]
    if unknown:
        raise NothingSelectedError(
            f"There is no {', '.join(unknown)} in {', '.join(map(str, roots))}. Check "
            "--participant-label."
        )
    return participants


def _build_run_filter(settings: GroupSettings) -> RunFilter:
    """Return a predicate that applies the selection options to a run's stage, name and file."""
    filters: dict[str, dict[str, Any]] = {}
    if settings.bids_filter_file:
        from bids_app.io.discovery.filters import matches_filter, read_filters
        from bids_app.io.discovery.layout import BidsFile

        filters = read_filters(settings.bids_filter_file)

    def is_selected(stage: str, name: str, path: Path | None) -> bool:
        entities = parse_name(name)
        if stage == "anat":  # a T1w may serve other sessions
            return True
        if settings.session_label and entities.get("ses") not in settings.session_label:
            return False
        if settings.task_id and stage == "func" and entities.get("task") not in settings.task_id:
            return False
        if not (requested := filters.get("bold" if stage == "func" else stage)):
            return True
        file_entities = BidsFile(Path(), path or Path(stage, f"{name}_relmat.tsv")).entities
        if path and (desc := parse_name(path.name).get("desc")):  # pybids cuts a label at a dot
            file_entities = file_entities | {"desc": desc}
        ignored_keys = {*FILE_ENTITIES, *(set(OPTIONAL_ENTITIES) - file_entities.keys())}
        expected = {key: value for key, value in requested.items() if key not in ignored_keys}
        return matches_filter(file_entities, expected)

    return is_selected


def _iterate_finished_runs(
    runs: list[RunFiles], records: dict[StageRunKey, ProvenanceRecord]
) -> Iterator[RunFiles]:
    """Yield the runs whose files a record of their own dataset lists, each with that record."""
    for run in (run for run in runs if run.key in records):
        record = records[run.key].get_results(run.atlas)
        if record.status == "done" and run.path.relative_to(run.root).as_posix() in record.outputs:
            yield replace(run, record=record)


def _select_atlas(runs: list[RunFiles], requested_atlas: str | None, is_saved: bool) -> str:
    available = {run.atlas.lower(): run.atlas for run in sorted(runs, key=lambda r: r.stage)}
    functional = {run.atlas.lower() for run in runs if run.stage == "func"} or available.keys()
    if requested_atlas is None and len(functional) > 1:
        listed = ", ".join(sorted(available[name] for name in functional))
        raise UsageError(f"There are connectomes on {listed}. Choose with --atlas.")
    if requested_atlas is None or not available:
        return available[min(functional)] if available else requested_atlas or ""
    if requested_atlas.lower() not in available:
        raise (UnusableDataError if is_saved else NothingSelectedError)(
            f"The analysis needs the atlas {requested_atlas}, but the connectomes are on "
            f"{', '.join(sorted(available.values()))}. Run the participant level with that atlas, "
            f"or {'train on' if is_saved else 'choose'} one of these."
        )
    return available[requested_atlas.lower()]


def _select_sc_measure(runs: list[RunFiles], settings: GroupSettings) -> list[RunFiles]:
    requested = settings.sc_measure
    accepted = AUTO_SC_MEASURES if requested == "auto" else (requested,)
    available = {SC_MEASURES[run.measure] for run in runs if run.stage == "dwi"}
    if requested not in {"auto", *available} and not settings.apply:
        raise NothingSelectedError(
            f"No SC has the measure {requested} (available: "
            f"{', '.join(sorted(available)) or 'none'}). Choose another --sc-measure, or run the "
            "participant level on the diffusion scans with this version."
        )
    return [run for run in runs if run.stage != "dwi" or SC_MEASURES[run.measure] in accepted]


def _match_excluded_runs(labels: tuple[str, ...], runs: list[StageRunKey]) -> set[StageRunKey]:
    by_participant = defaultdict(list)
    for run in runs:
        by_participant[get_participant_id(run[1])].append(run)
    excluded = set()
    for label in labels:
        name = f"sub-{label.removeprefix('sub-')}"
        entities = parse_name(name)
        is_valid = build_name(entities) == name  # else sub-01_ses2 would match all of sub-01
        candidates = by_participant[get_participant_id(name)] if is_valid else []
        matches = {run for run in candidates if entities.items() <= parse_name(run[1]).items()}
        if not matches:
            log.warning("--exclude %s matches none of the selected scans.", label)
        excluded |= matches
    return excluded
