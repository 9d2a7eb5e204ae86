"""The group level: from connectomes and phenotypes to one analysis and its report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from logging.handlers import BufferingHandler
from pathlib import Path
from sys import maxsize
from typing import Any

import joblib

from bids_app.device import select_device
from bids_app.errors import MissingInputError, UsageError
from bids_app.io.analyses import AnalysisDirectory, find_analyses, get_analysis_path
from bids_app.io.connectomes.summaries import QUALITY, write_quality, write_stack
from bids_app.io.description import get_software_versions
from bids_app.io.model_io import FoldCache
from bids_app.io.saved_models import write_signatures
from bids_app.reports.group import write_group_report
from bids_app.settings import GroupSettings
from bids_app.workflows.group.analysis_writer import AnalysisWriter
from bids_app.workflows.group.application import apply_analysis, load_application_data
from bids_app.workflows.group.demographics import write_demographics
from bids_app.workflows.group.descriptives import write_descriptives
from bids_app.workflows.group.experiments import run_experiments
from bids_app.workflows.group.group_data import GroupData, load_training_data
from bids_app.workflows.group.inference import MEASURE_DESCRIPTIONS
from bids_app.workflows.group.plan import AnalysisPlan, plan_analysis
from bids_app.workflows.group.saliency_maps import get_atlas_name, write_saliency_maps
from bids_app.workflows.group.screening import write_screening

# Options that affect only paths and execution, not results.
RUNTIME_OPTIONS = (
    *("bids_dir", "output_dir", "derivatives", "work_dir", "nprocs", "omp_nthreads", "mem"),
    *("device", "use_plugin", "reports_only", "dry_run", "verbose", "skip_bids_validation"),
)
LIST_OPTIONS = ("participant_label", "exclude")  # too long for every sidecar in a large study

log = logging.getLogger(__name__)


def run_group(settings: GroupSettings) -> None:
    """Run the group level, and write one analysis with its report for each atlas.

    Parameters
    ----------
    settings : GroupSettings
    """
    if settings.reports_only:
        _rewrite_reports(settings)
        return
    if not (settings.use_plugin or settings.dry_run):  # a login node may have no GPU
        select_device(settings.device)
    source = AnalysisDirectory(settings.apply) if settings.apply else None
    for atlas_spec in settings.atlas or [None]:
        with _capture_warnings() as warnings:
            _run_analysis(settings, atlas_spec, source, warnings)


def _run_analysis(
    settings: GroupSettings,
    atlas_spec: str | None,
    source: AnalysisDirectory | None,
    warnings: list[logging.LogRecord],
) -> None:
    atlas = get_atlas_name(atlas_spec) if atlas_spec else None
    path = _resolve_analysis_path(settings, atlas, source)
    if source:
        data = load_application_data(source, atlas, settings)
    else:
        data = load_training_data(settings, atlas)
    plan = source or plan_analysis(data.cohort, settings)
    _report_plan(data, plan, path, settings)
    if settings.dry_run:
        return

    provenance = {
        "Sources": data.selection.pipelines,
        "Settings": _get_result_options(settings, LIST_OPTIONS),
    }
    analysis = AnalysisDirectory(path, provenance)
    summary = _summarize_inputs(data, source, settings)
    fold_cache = FoldCache(settings.work_directory, path)
    with analysis.acquire_lock():
        write_quality(settings.output_dir, data.quality, provenance)
        if data.full_cohort.scans:
            write_stack(settings.output_dir, data.full_cohort, provenance)
        if not analysis.is_current(summary["key"]):
            with analysis.replace_atomically(summary["key"]) as draft:
                writer = AnalysisWriter(draft, settings, fold_cache)
                results = _execute_plan(plan, data, atlas_spec, writer)
                messages = list(dict.fromkeys(record.getMessage() for record in warnings))
                draft.write_summary(summary | results | {"warnings": messages})
            fold_cache.prune()
        if not source:
            for name in MEASURE_DESCRIPTIONS:
                analysis.copy_table_to_group(name)
        log.info("The report is %s", write_group_report(settings.output_dir, path))


def _execute_plan(
    plan: AnalysisPlan | AnalysisDirectory,
    data: GroupData,
    atlas_spec: str | None,
    writer: AnalysisWriter,
) -> dict[str, Any]:
    """Run a plan, or apply a saved analysis; return the summary of the steps."""
    write_descriptives(data, writer)
    writer.directory.write_table("quality", data.quality, QUALITY)
    if not data.cohort.is_sc_only:
        writer.steps["cohort"] = write_screening(
            data.cohort, data.region_coverage, data.duplicates, writer.directory
        )
    if isinstance(plan, AnalysisPlan):
        write_demographics(data, writer)
        run_experiments(data, plan, writer)
        write_saliency_maps(data, atlas_spec, writer)
        if writer.directory.has_models():
            write_signatures(data.cohort.scans, list(data.cohort.table["name"]), writer.directory)
    else:
        apply_analysis(plan, data.cohort, writer)
    writer.write_shared()
    return writer.build_summary()


def _resolve_analysis_path(
    settings: GroupSettings, atlas: str | None, source: AnalysisDirectory | None
) -> Path:
    target = settings.target or (source.read_summary()["target"] if source else None)
    path = get_analysis_path(settings.output_dir, settings.analysis_label, target)
    if len(settings.atlas) > 1:
        path = path.with_name(f"{path.name}_atlas-{atlas}")
    while source and AnalysisDirectory(path).has_models():  # never replace trained models
        if settings.analysis_label:
            raise UsageError(f"{path} contains trained models. Use another --analysis-label.")
        path = path.with_name(f"{path.name}-applied")
    return path


def _report_plan(
    data: GroupData, plan: AnalysisPlan | AnalysisDirectory, path: Path, settings: GroupSettings
) -> None:
    """Log the sample size and the steps. A dry run prints them, with all exclusions."""
    cohort, excluded = data.cohort, data.excluded
    lines = [
        f"{path}: {cohort.participant_count} participants, {len(cohort.scans)} scans, "
        f"atlas {cohort.atlas or 'n/a'}."
    ]
    if isinstance(plan, AnalysisPlan):
        lines += plan.describe()
    else:
        lines.append(f"Applying the models of {plan.path}.")
    if settings.dry_run:
        names = excluded["name"].fillna(excluded["participant_id"])
        exclusions = (
            f"Excluded: {name}: {reason}"
            for name, reason in zip(names, excluded["reason"], strict=True)
        )
        print(*lines, *exclusions, sep="\n")
    else:
        for line in [*lines, data.summarize_exclusions()]:
            log.info("%s", line)


def _summarize_inputs(
    data: GroupData, source: AnalysisDirectory | None, settings: GroupSettings
) -> dict[str, Any]:
    """Return the input fields of `analysis.json`, with a cache `key` of data and settings."""
    cohort, source_summary = data.cohort, source.read_summary() if source else {}
    summary = {
        "target": source_summary.get("target", cohort.target),
        "task": source_summary.get("task", cohort.task),
        "classes": source_summary.get("classes", cohort.classes),
        "interaction": cohort.interaction,
        "atlas": cohort.atlas,
        "people": cohort.participant_count,
        "scans": len(cohort.scans),
        "applied": source and source.path.name,
        "inputs": data.selection.methods,
        "settings": _get_result_options(settings),
        "software": get_software_versions(),
    }
    frames = cohort.table, cohort.regions, data.excluded, data.quality
    tables = [frame.to_csv() for frame in frames]
    unused_scans = data.full_cohort.select(  # they have graph measures too
        ~data.full_cohort.table["name"].isin(cohort.table["name"]).to_numpy()
    ).scans
    return summary | {
        "key": joblib.hash((summary, source_summary.get("key"), tables, cohort.scans, unused_scans))
    }


def _get_result_options(settings: GroupSettings, omitted: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the options that affect results, with paths reduced to file names."""
    names = [field.name for field in fields(settings) if field.name not in RUNTIME_OPTIONS]
    options = {name: getattr(settings, name) for name in names if name not in omitted}
    options["atlas"] = [Path(atlas).name for atlas in settings.atlas]
    return {
        name: value.name if isinstance(value, Path) else value for name, value in options.items()
    }


def _rewrite_reports(settings: GroupSettings) -> None:
    """Rewrite the report of the requested analysis, or by default of all."""
    paths = find_analyses(settings.output_dir)
    if settings.analysis_label or settings.target:
        requested = get_analysis_path(settings.output_dir, settings.analysis_label, settings.target)
        paths = [
            path for path in paths if requested.name in (path.name, path.name.split("_atlas-")[0])
        ]
    if not paths:
        raise MissingInputError(
            f"{settings.output_dir / 'group'} has no such analysis. Run without --reports-only."
        )
    for path in paths:
        if settings.dry_run:
            print(f"{path}: redraw the report.")
        else:
            log.info("The report is %s", write_group_report(settings.output_dir, path))


@contextmanager
def _capture_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect the logged warnings, for the report."""
    handler, logger = BufferingHandler(maxsize), logging.getLogger("bids_app")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
