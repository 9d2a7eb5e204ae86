"""Graph measures and structure-function coupling of each scan, for whole brain and regions."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_app.evaluation.cohort import ID_COLUMNS, Cohort
from bids_app.evaluation.metrics import compute_weighted_mean
from bids_app.statistics.connectivity import compute_coupling
from bids_app.statistics.graph import compute_graph_measures
from bids_app.statistics.networks import assign_networks


@dataclass(frozen=True)
class ScanMeasures:
    """Metrics of one kind of connectome.

    Attributes
    ----------
    measure : {"fc", "sc"}
    scans : DataFrame
        The rows of `Cohort.table` that the arrays describe.
    whole_brain : dict of ndarray of shape (n_scans,)
    regional : dict of ndarray of shape (n_scans, n_regions)
    """

    measure: str
    scans: pd.DataFrame
    whole_brain: dict[str, np.ndarray]
    regional: dict[str, np.ndarray]

    def select_scans(self, cohort: Cohort) -> "ScanMeasures":
        """Return the measures of the scans of `cohort`, in its order."""
        rows = pd.Series(range(len(self.scans)), self.scans["name"])[cohort.table["name"]].values
        return replace(
            self,
            scans=cohort.table,
            whole_brain={name: values[rows] for name, values in self.whole_brain.items()},
            regional={name: values[rows] for name, values in self.regional.items()},
        )

    def tabulate(self, region_names: list[str]) -> pd.DataFrame:
        """Return a column for each metric, and a row for each scan and region.

        The first row of each scan has no `region`, and holds the whole-brain values.
        """
        scan_count, row_count = len(self.scans), 1 + len(region_names)
        ids = self.scans[ID_COLUMNS]
        table = ids.iloc[np.repeat(range(scan_count), row_count)].reset_index(drop=True)
        table = table.assign(measure=self.measure, region=[None, *region_names] * scan_count)
        undefined = np.full((scan_count, len(region_names)), np.nan)
        for name, values in self.whole_brain.items():
            table[name] = np.column_stack([values, self.regional.get(name, undefined)]).ravel()
        return table


def measure_graphs(cohort: Cohort, thread_count: int = 1) -> list[ScanMeasures]:
    """Compute the graph measures of FC and of SC, each for the scans that have it.

    Parameters
    ----------
    cohort : Cohort
    thread_count : int
        The number of scans that are measured at once.

    Returns
    -------
    list of ScanMeasures
        Those of FC, then of SC; a measure that no scan has is omitted.
    """
    networks, results = assign_networks(cohort.regions), []
    for measure, scan_mask in (("fc", cohort.has_fc), ("sc", cohort.has_sc)):
        if scan_mask.any():
            selected = cohort.select(scan_mask)
            matrices = [getattr(scan, measure) for scan in selected.scans]
            graph = compute_graph_measures(matrices, networks, thread_count=thread_count)
            if measure == "sc":  # it has no negative weight
                del graph.whole_brain["strength_negative"], graph.regional["strength_negative"]
            results.append(ScanMeasures(measure, selected.table, graph.whole_brain, graph.regional))
    return results


def measure_coupling(cohort: Cohort) -> ScanMeasures | None:
    """Compute each region's coupling and its mean; None if no scan has both FC and SC."""
    cohort = cohort.select(cohort.has_fc & cohort.has_sc)
    if not cohort.scans:
        return None
    values = np.array(
        [compute_coupling(scan.fc, scan.sc) for scan in cohort.scans if scan.sc is not None]
    )
    means = compute_weighted_mean(values, np.ones(1))
    return ScanMeasures("sc", cohort.table, {"coupling": means}, {"coupling": values})
