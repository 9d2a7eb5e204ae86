"""Workflow from a BOLD run to regional signals and functional connectivity."""

from typing import Any

import numpy as np
import pandas as pd

from bids_app.atlases import Atlas
from bids_app.functional.regions import (
    RegionalSignals,
    compute_functional_connectivity,
    compute_partial_correlation,
    extract_regional_signals,
    find_region_members,
)
from bids_app.functional.reho import NEIGHBOR_OFFSETS
from bids_app.imaging.anatomy import Anatomy
from bids_app.io.confounds import describe_components
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.scans import BoldRun
from bids_app.io.timing import check_bold, read_run_events
from bids_app.io.transforms import write_affine
from bids_app.qc.checks import QCStatus, StageResult
from bids_app.qc.coverage import check_region_loss
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.bold_alignment import AlignedRun, align_raw, open_preprocessed
from bids_app.workflows.participant.bold_denoising import (
    DenoisedRun,
    build_denoising_config,
    denoise_run,
)
from bids_app.workflows.participant.bold_qc import describe_alignment, describe_run
from bids_app.workflows.participant.bold_series import (
    write_denoised_series,
    write_preprocessed_series,
)


def process_bold(
    run: BoldRun,
    anatomy: Anatomy | None,
    atlases: list[Atlas],
    settings: ParticipantSettings,
    writer: DerivativeWriter,
) -> StageResult:
    """Align and denoise a run, then write the regional signals and the FC of each atlas.

    Parameters
    ----------
    run : BoldRun
    anatomy : Anatomy or None
        If None, it is estimated from the run, or taken from the template of a preprocessed run.
    atlases : list of Atlas
    settings : ParticipantSettings
    writer : DerivativeWriter

    Returns
    -------
    StageResult
    """
    check_bold(run, settings.ignore)
    # Validate the cutoffs before the slow steps.
    build_denoising_config(run, settings).build_filter()
    events = read_run_events(run) if settings.regress_task else None
    aligned = (open_preprocessed if run.space else align_raw)(run, anatomy, atlases, settings)
    if aligned.result.status is QCStatus.FAIL:
        return describe_alignment(aligned)
    denoised = denoise_run(run, aligned, events, settings)
    aligned = denoised.aligned
    signals = {atlas.name: _parcellate_run(atlas, aligned, denoised, settings) for atlas in atlases}
    if failure := check_region_loss(
        {name: regions.voxel_counts > 0 for name, regions in signals.items()}
    ):
        return describe_alignment(aligned) | StageResult([failure])

    metadata = _build_metadata(run, aligned, denoised)
    sample_mask = denoised.model.sample_mask
    spikes = pd.DataFrame(np.eye(len(sample_mask), dtype=int)[:, ~sample_mask])
    confounds = denoised.model.confounds.join(spikes.rename(columns="motion_outlier{:02}".format))
    writer.write_table(OutputSuffix.CONFOUNDS, confounds, metadata | describe_components(confounds))
    for atlas in atlases:
        _write_regions(atlas, signals[atlas.name], denoised, settings, metadata, writer)
    if not run.space:
        writer.write_volume(OutputSuffix.BOLD_REFERENCE, aligned.reference)
    if not run.space and anatomy:
        write_affine(writer.register_output(OutputSuffix.BOLD_TO_T1W), aligned.anatomy_to_reference)
    if "bold" in settings.save:
        write_denoised_series(denoised, settings, metadata, writer)
    if "preproc" in settings.save:
        write_preprocessed_series(run, denoised, settings.template, metadata, writer)
    return describe_run(run, aligned, denoised, atlases, signals, settings)


def _parcellate_run(
    atlas: Atlas, aligned: AlignedRun, denoised: DenoisedRun, settings: ParticipantSettings
) -> RegionalSignals:
    return extract_regional_signals(
        denoised.time_series,
        denoised.valid_voxel_mask,
        find_region_members(aligned.anatomy.regions[atlas.name], atlas.indices, denoised.points),
        depth=settings.depth,
        trim=settings.trim,
        min_coverage=settings.min_coverage,
    )


def _build_metadata(run: BoldRun, aligned: AlignedRun, denoised: DenoisedRun) -> dict[str, Any]:
    band = denoised.model.band
    task = run.echoes[0].metadata.get("TaskName")
    return ({"TaskName": task} if task else {}) | {
        "RepetitionTime": band.repetition_time,
        "DummyScans": aligned.dummy_scans,
        "NoiseVolumes": aligned.noise_volume_count,
        "OutlierVolumes": int(denoised.model.censoring.outlier_mask.sum()),
        "RespirationHz": denoised.model.censoring.respiration_hz,
        "CensoredVolumes": int((~denoised.model.sample_mask).sum()),
        "Minutes": denoised.model.retained_minutes,
        "MeanFramewiseDisplacement": denoised.model.confounds["framewise_displacement"].mean(),
        "Filter": band.filter_type,
        "HighPassHz": band.low_hz or None,
        "LowPassHz": band.high_hz or None,
        "Regressors": denoised.model.regressor_names,
        "DegreesOfFreedom": denoised.model.degrees_of_freedom,
    }


def _write_regions(
    atlas: Atlas,
    signals: RegionalSignals,
    denoised: DenoisedRun,
    settings: ParticipantSettings,
    metadata: dict[str, Any],
    writer: DerivativeWriter,
) -> None:
    signals_by_output = {
        OutputSuffix.MEAN_SIGNALS: signals.mean,
        OutputSuffix.TRIMMED_SIGNALS: signals.trimmed,
    }
    for output, rows in signals_by_output.items():
        table = pd.DataFrame(denoised.model.insert_censored_rows(rows), columns=atlas.names)
        writer.write_table(
            output, table, metadata | {"Units": "percent signal change"}, atlas=atlas.name
        )
    coverage = pd.DataFrame({"Node": atlas.names, "coverage": signals.coverage})
    writer.write_table(OutputSuffix.COVERAGE, coverage, atlas=atlas.name)
    for output, column, voxel_values, details in (
        (OutputSuffix.ALFF, "alff", denoised.alff, {"Units": "percent signal change"}),
        (OutputSuffix.REHO, "reho", denoised.reho, {"NeighborhoodVoxels": len(NEIGHBOR_OFFSETS)}),
    ):
        table = pd.DataFrame({"Node": atlas.names, column: signals.average_voxels(voxel_values)})
        writer.write_table(output, table, metadata | details, atlas=atlas.name)

    selected = signals.mean if settings.signal == "mean" else signals.trimmed
    metadata = metadata | {"Signal": settings.signal}
    fc = compute_functional_connectivity(selected)
    writer.write_matrix(OutputSuffix.FC, fc, atlas.names, metadata, atlas=atlas.name)
    partial_fc, shrinkage = compute_partial_correlation(selected)
    metadata |= {"LedoitWolfShrinkage": shrinkage}
    writer.write_matrix(
        OutputSuffix.PARTIAL_FC, partial_fc, atlas.names, metadata, atlas=atlas.name
    )
