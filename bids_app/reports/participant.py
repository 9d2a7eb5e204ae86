"""The participant report: QC status first, then the figures of each scan."""

from collections.abc import Callable
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

from bids_app.io.outputs import get_report_path
from bids_app.io.records import ProvenanceRecord, read_records
from bids_app.io.unused_images import read_unused_images
from bids_app.reports.figures import anatomy, bold, connectomes, diffusion, nuclei
from bids_app.reports.glossary import STAGE_LABELS, STATUS_ORDER, format_count, format_list
from bids_app.reports.methods import CITATION_STEM, count_processing_variants, describe_scans
from bids_app.reports.page import Figure, build_panel, write_page
from bids_app.reports.scan import ScanSection

Plot = Callable[[ScanSection], Figure | None]
Plots = dict[str, Plot]

MAX_PAGE_BYTES = 4_700_000  # small enough to send by email
TEXT_BYTES_PER_SCAN = 6_000

ALIGNMENT_PLOTS: Plots = {
    "Alignment with the anatomy": anatomy.plot_coregistration,
    "Distortion correction": anatomy.plot_distortion,
}
STAGE_PLOTS: dict[str, Plots] = {
    "anat": {
        "Brain mask and tissue": anatomy.plot_tissue,
        "Alignment with the template": anatomy.plot_normalization,
        "Atlas regions": anatomy.plot_regions,
        "Subcortical nuclei": nuclei.plot_nuclei,
    },
    "func": ALIGNMENT_PLOTS
    | {"Motion and signal": bold.plot_carpet, "Depth trimming": bold.plot_functional_boxplot},
    "dwi": ALIGNMENT_PLOTS
    | {
        "Fiber directions": diffusion.plot_color_fa,
        "Streamlines": diffusion.plot_streamlines,
        "Streamline weights": diffusion.plot_streamline_density,
        "Head motion": diffusion.plot_dwi_motion,
        "Gibbs ringing": diffusion.plot_unringing,
        "Bias field": diffusion.plot_bias_field,
    },
}
ATLAS_PLOTS: dict[str, dict[str, Callable[..., Figure | None]]] = {
    "anat": {},
    "func": {
        "Functional connectome": connectomes.plot_fc,
        "ALFF and ReHo": connectomes.plot_local_activity,
    },
    "dwi": {"Structural connectome": connectomes.plot_sc},
}


def write_participant_report(root: Path, participant: str) -> Path:
    """Write `sub-<label>.html` from a participant's provenance records and derivatives.

    Parameters
    ----------
    root : Path
        Output directory of the BIDS App.
    participant : str
        Participant label, with or without the `sub-` prefix.

    Returns
    -------
    Path
        The HTML report. Figures that would exceed `MAX_PAGE_BYTES` are only listed.
    """
    participant = "sub-" + participant.removeprefix("sub-")
    records = read_records(root, participant)
    scans = [ScanSection(root, record, records) for record in records]
    _draw_panels(scans)
    return write_page(
        get_report_path(root, participant),
        "participant.html.j2",
        title=participant,
        status=_get_overall_status(scans),
        headline=_format_headline(scans),
        scans=scans,
        unused_images=_list_unused_images(root, participant, records),
        methods=describe_scans(count_processing_variants(records)),
        citation=CITATION_STEM,
    )


def _list_unused_images(
    root: Path, participant: str, records: list[ProvenanceRecord]
) -> dict[str, str]:
    """Omit the images that the latest run skipped but that have results from an earlier one."""
    sources = {source for record in records for source in record.sources}
    reasons = read_unused_images(root, participant)
    return {path: reason for path, reason in reasons.items() if path not in sources}


def _get_plots(record: ProvenanceRecord) -> Plots:
    return STAGE_PLOTS[record.stage] | {
        f"{title}, {atlas}": partial(plot, atlas=atlas)
        for results in record.results or [record]
        for atlas in results.atlases
        for title, plot in ATLAS_PLOTS[record.stage].items()
    }


def _draw_panels(scans: list[ScanSection]) -> None:
    """Draw panels up to the size limit, interleaving stages so that each is represented."""
    queues = (
        _prioritize_plots([scan for scan in scans if scan.record.stage == stage])
        for stage in STAGE_LABELS
    )
    remaining_bytes = MAX_PAGE_BYTES - TEXT_BYTES_PER_SCAN * len(scans)
    for scan, title, plot in filter(None, chain(*zip_longest(*queues))):
        panel = build_panel(title, plot, scan) if remaining_bytes > 0 else None
        if panel and panel.figure:
            remaining_bytes -= len(panel.figure.drawing.body.encode()) + len(panel.figure.caption)
        if remaining_bytes <= 0:
            scan.omitted_panels.append(title)
        elif panel:
            scan.panels.append(panel)


def _prioritize_plots(scans: list[ScanSection]) -> list[tuple[ScanSection, str, Plot]]:
    """Interleave the scans' plots, with the scans in order of decreasing severity."""
    worst_first = sorted(scans, key=lambda scan: STATUS_ORDER.index(scan.status))
    figures = ([(scan, *item) for item in _get_plots(scan.record).items()] for scan in worst_first)
    return list(filter(None, chain(*zip_longest(*figures))))


def _get_overall_status(scans: list[ScanSection]) -> str:
    """Return the worst status. An excluded run is a failure only if no connectome remains."""
    statuses = {scan.status for scan in scans}
    has_connectome = any(
        scan.record.status == "done" and scan.record.stage != "anat" for scan in scans
    )
    if not scans or "fail" in statuses or ("excluded" in statuses and not has_connectome):
        return "fail"
    return "pass" if statuses == {"pass"} else "check"


def _format_headline(scans: list[ScanSection]) -> str:
    if not scans:
        return "No scan was processed."
    status_labels = {"fail": "Failed", "excluded": "Excluded", "check": "Needs review"}
    sentences = []
    for status, label in status_labels.items():
        if flagged := [_format_flagged_scan(scan) for scan in scans if scan.status == status]:
            sentences.append(f"{label}: {format_list(flagged, max_items=4)}.")
    passed_count = sum(scan.status == "pass" for scan in scans)
    return " ".join(
        [f"{passed_count} of {format_count(len(scans), 'scan')} passed every check.", *sentences]
    )


def _format_flagged_scan(scan: ScanSection) -> str:
    names = [check.name for check in scan.worst_checks]
    return f"{scan.title} ({', '.join(names)})" if names else scan.title
