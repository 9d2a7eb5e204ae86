"""Validation of a scan's headers, sidecars and tables before processing."""

from collections.abc import Collection

from bids_app.io.fieldmaps import check_fieldmap, get_linked_source, read_phase_encoding
from bids_app.io.gradients import check_dwi, group_runs
from bids_app.io.images import open_series
from bids_app.io.scans import AnatScan, BoldRun, DwiScan, FieldMap, ImageFile, Scan
from bids_app.io.timing import check_bold, read_run_events


def inspect_scan(scan: Scan, ignore: Collection[str] = (), regress_task: bool = False) -> str:
    """Validate a scan and return a one-line description of it.

    Parameters
    ----------
    scan : Scan
        The scan to validate.
    ignore : collection of str, optional
        The values of `--ignore`.
    regress_task : bool, optional
        Whether to validate the events of a BOLD run.
    """
    if isinstance(scan, AnatScan):
        return _describe_image(scan.t1w) + (", with a lesion mask" if scan.lesion else "")
    if isinstance(scan, BoldRun):
        check_bold(scan, ignore)
        if regress_task:
            read_run_events(scan)
        if scan.fieldmap:
            check_fieldmap(scan.fieldmap, scan.echoes[0])
        images = [_describe_image(echo, scan.fieldmap) for echo in scan.echoes]
    else:
        _check_dwi_scan(scan)
        images = [_describe_image(series.image, series.fieldmap) for series in scan.series]
    anatomy = scan.anatomy.t1w.path.name if scan.anatomy else "the template"
    return f"{', '.join(images)}; regions mapped through {anatomy}"


def _check_dwi_scan(scan: DwiScan) -> None:
    """Validate all phase encodings, since the main series' field map also corrects the others."""
    main, *others = (runs[0].series for runs in group_runs(check_dwi(scan)))
    if main.fieldmap:
        check_fieldmap(main.fieldmap, main.image)
        for series in others:
            read_phase_encoding(get_linked_source(main.fieldmap, series.image))


def _describe_image(source: ImageFile, fieldmap: FieldMap | None = None) -> str:
    series = open_series(source.path)
    shape = (*series.shape, series.volume_count) if series.volume_count > 1 else series.shape
    size = " x ".join(map(str, shape))
    if not fieldmap:
        return f"{source.path.name} ({size})"
    return f"{source.path.name} ({size}, {fieldmap.kind} field map)"
