"""Move a scan's staged outputs into the dataset, and retain what they do not replace."""

from dataclasses import replace
from pathlib import Path

from bids_app.io.files import write_arrays, write_atomically
from bids_app.io.names import parse_ids, parse_name
from bids_app.io.outputs import DerivativeWriter
from bids_app.io.records import (
    ProvenanceRecord,
    get_record_path,
    read_record,
    read_records,
    write_record,
)
from bids_app.qc.checks import QCCheck, QCStatus, StageResult

INTERRUPTED_REASON = "The run was stopped while it replaced this scan's results. Run it again."


def commit_results(
    root: Path, record: ProvenanceRecord, staged: DerivativeWriter
) -> ProvenanceRecord:
    """Move a scan's staged files to the same relative paths under `root`, and store its record.

    Parameters
    ----------
    root : Path
        The output directory.
    record : ProvenanceRecord
        Provenance of the staged results.
    staged : DerivativeWriter
        The writer that produced them in a staging directory.

    Returns
    -------
    ProvenanceRecord
        `record` with the status `done`, its outputs, and the retained previous results.
    """
    outputs = sorted({path.relative_to(staged.root).as_posix() for path in staged.output_paths})
    path = get_record_path(root, record.stage, record.name)
    if path.exists():
        record = replace(record, retained=read_record(path).list_retained(record, outputs))
    plot_data_path = staged.root / "plot_data.npz"
    write_arrays(plot_data_path, record.result.plot_data)
    # While old and new files are mixed, no record may list either as a result.
    interrupted = StageResult([QCCheck("Processing", QCStatus.FAIL, INTERRUPTED_REASON)])
    write_record(root, replace(record, status="failed", result=interrupted))
    for output in outputs:
        with write_atomically(root / output) as temporary_path:
            (staged.root / output).replace(temporary_path)
    plot_data_path.replace(path.with_suffix(".npz"))
    result = replace(record.result, plot_data={})
    record = replace(record, status="done", outputs=outputs, result=result)
    write_record(root, record)
    if record.stage == "dwi":
        for other in read_records(root, record.participant):
            if _is_renamed(other, record):
                _remove_superseded(root, other, record)
    return record


def _is_renamed(old: ProvenanceRecord, new: ProvenanceRecord) -> bool:
    """Return whether these are one diffusion scan, whose entities changed with its series."""
    old_entities, new_entities = (parse_name(record.name).items() for record in (old, new))
    is_nested = old_entities < new_entities or new_entities < old_entities
    return old.stage == new.stage and parse_ids(old.name) == parse_ids(new.name) and is_nested


def _remove_superseded(root: Path, old: ProvenanceRecord, new: ProvenanceRecord) -> None:
    """Remove the outputs of `old` that `new` has also written under its new name."""
    counterparts = {path.replace(f"/{new.name}_", f"/{old.name}_") for path in new.outputs}
    superseded = counterparts & {path for record in old.results for path in record.outputs}
    if retained := old.list_retained(new, superseded):
        write_record(root, replace(retained[0], retained=retained[1:]))
    else:
        path = get_record_path(root, old.stage, old.name)
        path.unlink(missing_ok=True)
        path.with_suffix(".npz").unlink(missing_ok=True)
    for output in superseded:
        (root / output).unlink(missing_ok=True)
