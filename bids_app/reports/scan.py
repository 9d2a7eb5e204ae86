"""The section of a participant report that shows one scan."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.io.names import parse_ids
from bids_app.io.outputs import DerivativeWriter, OutputSuffix, get_atlas_table_path
from bids_app.io.records import ProvenanceRecord, read_plot_data
from bids_app.io.tables import read_derivative_table
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.reports.glossary import STAGE_LABELS
from bids_app.reports.page import Panel

NO_DIFFERENCE = "the same settings"


@dataclass
class ScanSection:
    """A provenance record, access to its derivatives, and the panels drawn from them."""

    root: Path
    record: ProvenanceRecord
    siblings: list[ProvenanceRecord]
    panels: list[Panel] = field(default_factory=list)
    omitted_panels: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        """The heading, such as `BOLD task-rest run-1`."""
        return " ".join([STAGE_LABELS[self.record.stage], *self.record.name.split("_")[1:]])

    @property
    def anchor(self) -> str:
        """The HTML id of the section, to which the group report links."""
        return f"{self.record.name}_{self.record.stage}"

    @property
    def sources(self) -> str:
        """The names of the input files."""
        return ", ".join(Path(source).name for source in self.record.sources)

    @property
    def status(self) -> str:
        """`pass`, `check`, `fail` or `excluded`."""
        by_status = {"failed": QCStatus.FAIL, "excluded": "excluded"}
        return by_status.get(self.record.status, self.result.status)

    @cached_property
    def result(self) -> StageResult:
        """The stage result, with added checks for a failed rerun and for outdated results."""
        record, checks = self.record, []
        if rerun := record.failed_rerun:
            reason = (
                f"A rerun with {_describe_difference(rerun, record)} gave no result. "
                f"{rerun.result.failure_reason} The results shown are those of the earlier run, "
                f"with {_describe_difference(record, rerun)}."
            )
            checks.append(QCCheck("Rerun", QCStatus.CHECK, reason))
        for retained in record.retained:
            names = [*retained.atlases, *(f"--save {name}" for name in retained.saved)]
            if names and (difference := _describe_difference(retained, record)) != NO_DIFFERENCE:
                reason = f"The results of {', '.join(names)} are from a run with {difference}."
                checks.append(QCCheck("Earlier results", QCStatus.CHECK, reason))
        return record.result | StageResult(checks)

    @property
    def worst_checks(self) -> list[QCCheck]:
        """The checks that determine the status."""
        return [check for check in self.result.checks if check.status == self.result.status]

    @property
    def cause(self) -> str:
        """The reasons of the most severe checks."""
        return " ".join(check.reason for check in self.worst_checks)

    @cached_property
    def plot_data(self) -> dict[str, np.ndarray]:
        """The arrays that the stage saved for figures, with float16 converted to float32."""
        arrays = read_plot_data(self.root, self.record).items()
        return {
            name: array.astype(np.float32) if array.dtype == np.float16 else array
            for name, array in arrays
        }

    def read_regions(self, atlas: str) -> pd.DataFrame:
        """Return the table of an atlas."""
        return read_derivative_table(get_atlas_table_path(self.root, atlas), ["name"])

    def read_regional_table(self, output: OutputSuffix, atlas: str) -> pd.DataFrame | None:
        """Read a table with one row per region in atlas order; None if the scan lacks it."""
        path = DerivativeWriter(self.root, self.record.stage, self.record.name).get_path(
            output, atlas=atlas
        )
        if path.relative_to(self.root).as_posix() not in self.record.get_results(atlas).outputs:
            return None
        return (
            read_derivative_table(path, ["Node"])
            .set_index("Node")
            .loc[self.read_regions(atlas)["name"]]
        )

    def read_matrix(self, output: OutputSuffix, atlas: str) -> np.ndarray | None:
        """Read a connectome in atlas order; None if the scan lacks it."""
        table = self.read_regional_table(output, atlas)
        return (
            None if table is None else table.rename(columns=str.strip)[table.index].to_numpy(float)
        )

    def find_session_scan(self, stage: str) -> "ScanSection | None":
        """Return the first completed scan of `stage` in the same session, or None."""
        requested = (stage, "done", parse_ids(self.record.name))
        matches = (
            record
            for record in self.siblings
            if (record.stage, record.status, parse_ids(record.name)) == requested
        )
        return next((ScanSection(self.root, record, self.siblings) for record in matches), None)


def _describe_difference(record: ProvenanceRecord, reference: ProvenanceRecord) -> str:
    """Describe the options, algorithms and inputs of `record` that differ from `reference`."""
    differences = [
        f"--{name.replace('_', '-')} {json.dumps(value)}"
        for name, value in record.settings.items()
        if value != reference.settings.get(name)
    ]
    if record.algorithm_versions != reference.algorithm_versions:
        differences.append("another algorithm version")
    elif record.input_hash != reference.input_hash:
        differences.append("other input files")
    return ", ".join(differences) or NO_DIFFERENCE
