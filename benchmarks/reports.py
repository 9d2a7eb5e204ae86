"""Rendering a participant report, compared with nilearn plotting a few of its figures."""

import io
from pathlib import Path

from benchmarks.harness import COMMAND, DATA, THREADS, BenchmarkRow, measure_cost, run_command
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.records import read_records
from bids_app.reports.participant import write_participant_report

STAGE, STUDY, PARTICIPANT = "Participant report", "studyforrest", "sub-02"


def run_benchmark(directory: Path):
    """Process the study once, then time only the drawing."""
    run_command(
        COMMAND, DATA / "images/bids" / STUDY, directory, "participant", "--nprocs", THREADS
    )
    processing_seconds = sum(record.seconds for record in read_records(directory))
    page, cost = measure_cost(lambda: write_participant_report(directory, PARTICIPANT))
    figure_count = page.read_text(encoding="utf-8").count("<figure>")
    fraction = cost.seconds / (cost.seconds + processing_seconds)
    size = f"{page.stat().st_size / 1e6:.2f} MB"
    yield BenchmarkRow(
        STAGE,
        STUDY,
        "connectomap",
        cost,
        f"{figure_count} figures, {size}, {fraction:.1%} of the time",
    )

    from nilearn import plotting  # excluded from the timing

    size, cost = measure_cost(
        lambda: _plot_anatomy(plotting, DerivativeWriter(directory, "anat", PARTICIPANT))
    )
    yield BenchmarkRow(
        STAGE, STUDY, "nilearn", cost, f"only the 3 anatomical figures, {size / 1e6:.2f} MB"
    )


def _plot_anatomy(plotting, anat):
    """Draw six slices each of the tissue, the T1w and the atlas; return the SVG's size."""
    t1w, slices = (
        anat.get_path(OutputSuffix.T1W),
        {"display_mode": "z", "cut_coords": [*range(-30, 60, 15)]},
    )
    outlined = plotting.plot_anat(t1w, **slices)
    outlined.add_contours(anat.get_path(OutputSuffix.TISSUE), levels=[0.5, 1.5, 2.5])
    regions = plotting.plot_roi(anat.get_path(OutputSuffix.REGIONS, atlas="DK82"), t1w, **slices)
    stream = io.BytesIO()
    for display in (outlined, plotting.plot_anat(t1w, **slices), regions):
        display.frame_axes.figure.savefig(stream, format="svg")
        display.close()
    return stream.tell()
