"""The scans of one analysis, with their metadata and phenotypes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Literal

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from bids_app.evaluation.sessions import count_missing_regions
from bids_app.models.scans import Scan, compute_inverse_counts

ID_COLUMNS = ["participant_id", "session_id"]

PredictionTask = Literal["classification", "regression", "reconstruction"]


@dataclass(frozen=True)
class Cohort:
    """Scans on one atlas. Row i of `table` and of `covariates` belongs to `scans[i]`.

    Parameters
    ----------
    scans : list of Scan
    table : DataFrame
        `participant_id`; `session_id` (NaN without sessions); `name` (the entities common to the
        scan's runs, as in `sub-01_ses-1_task-rest`); `mean_fd`, `minutes` and `site` (NaN where
        unknown); `missing_regions` (a count); `without_t1w` (0 or 1); with a target, `truth`; with
        near-duplicates, `linked_to` (see `link_scans`).
    regions : DataFrame
        The atlas's table: `index name hemisphere x y z lobe network`.
    atlas : str
        The atlas's name.
    target : str, optional
        The name of the phenotype in `truth`.
    classes : tuple of str
        The labels of a categorical target, the reference class first.
    covariates : DataFrame
        Numeric or text columns, without missing values.
    confounds : tuple of str
        The columns of `table` that are adjusted for.
    site_column : str, optional
        The phenotype that `site` was read from.
    interaction : str, optional
        The name of the phenotype in the column `interaction`, on which the change may depend.
    interaction_classes : tuple of str
        Its labels if it is categorical, the reference class first.
    """

    scans: list[Scan]
    table: pd.DataFrame
    regions: pd.DataFrame
    atlas: str
    target: str | None = None
    classes: tuple[str, ...] = ()
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame)
    confounds: tuple[str, ...] = ()
    site_column: str | None = None
    interaction: str | None = None
    interaction_classes: tuple[str, ...] = ()

    @property
    def task(self) -> PredictionTask | None:
        """The prediction task of the target; None without a target."""
        if self.target is None:
            return None
        return "classification" if self.classes else "regression"

    @property
    def y(self) -> np.ndarray:
        """Each scan's target: its index in `classes`, or its value."""
        if self.classes:
            return pd.Index(self.classes).get_indexer(self.table["truth"])
        return self.table["truth"].to_numpy(float)

    @property
    def region_names(self) -> list[str]:
        """The regions' names, in the order of the matrices."""
        return list(self.regions["name"])

    @property
    def has_fc(self) -> np.ndarray:
        """The mask of the scans that have FC."""
        return np.array([not np.isnan(scan.fc).all() for scan in self.scans], bool)

    @property
    def has_sc(self) -> np.ndarray:
        """The mask of the scans that have SC."""
        return np.array([scan.sc is not None for scan in self.scans], bool)

    @property
    def is_sc_only(self) -> bool:
        """Whether the cohort has SC, but no FC."""
        return bool(self.has_sc.any() and not self.has_fc.any())

    @property
    def participant_indices(self) -> np.ndarray:
        """Each scan's participant index."""
        return pd.factorize(self.table["participant_id"])[0]

    @property
    def participant_count(self) -> int:
        """The number of distinct participants."""
        return self.table["participant_id"].nunique()

    @property
    def individual_indices(self) -> np.ndarray:
        """Like `participant_indices`, with participants linked by a near-duplicate merged."""
        return pd.factorize(self.table.get("linked_to", self.table["participant_id"]))[0]

    @property
    def groups(self) -> np.ndarray:
        """The index of each scan's independent unit: its family or site, else its individual."""
        return pd.factorize(np.array([scan.group or scan.person for scan in self.scans]))[0]

    @property
    def weights(self) -> np.ndarray:
        """The sample weights, which sum to 1 for each participant."""
        return compute_inverse_counts(self.participant_indices)

    @property
    def fc_hashes(self) -> list[str]:
        """The result of `compute_fc_hash` for each scan."""
        return [compute_fc_hash(scan) for scan in self.scans]

    def select(self, scan_mask: np.ndarray) -> "Cohort":
        """Return the cohort of the scans where `scan_mask` is true."""
        rows = np.flatnonzero(scan_mask)
        return replace(
            self,
            scans=[self.scans[row] for row in rows],
            table=self.table.iloc[rows].reset_index(drop=True),
            covariates=self.covariates.reindex(rows).reset_index(drop=True),
        )

    def select_regions(self, region_mask: np.ndarray) -> "Cohort":
        """Return the cohort on the regions where `region_mask` is true."""
        if region_mask.all():
            return self
        scans = [select_scan_regions(scan, region_mask) for scan in self.scans]
        table = self.table.assign(
            missing_regions=[count_missing_regions(scan.fc) for scan in scans]
        )
        regions = self.regions[region_mask].reset_index(drop=True)
        return replace(self, scans=scans, table=table, regions=regions)

    def link_scans(self, pairs: np.ndarray) -> "Cohort":
        """Return the cohort with the participants of each of the (pairs, 2) scans as one group.

        The column `linked_to` holds the first participant ID of each scan's linked set.
        """
        components = find_components(self.participant_indices, *self.participant_indices[pairs].T)
        linked_ids = self.table["participant_id"].groupby(components).transform("first")
        return replace(
            self.assign_groups(linked_ids), table=self.table.assign(linked_to=linked_ids)
        )

    def assign_groups(self, labels: Iterable[object]) -> "Cohort":
        """Return the cohort with one of `labels` as the group of each scan."""
        rows = zip(self.scans, labels, strict=True)
        return replace(self, scans=[replace(scan, group=str(label)) for scan, label in rows])


def compute_fc_hash(scan: Scan) -> str:
    """Return a hash of the scan's FC, which identifies the scan under any name."""
    return sha256(scan.fc.tobytes()).hexdigest()[:16]


def select_scan_regions(scan: Scan, region_mask: np.ndarray) -> Scan:
    """Return `scan` on the regions where `region_mask` is true."""
    if region_mask.all():
        return scan
    edges = np.ix_(region_mask, region_mask)
    runs = (replace(run, signals=run.signals.compress(region_mask, axis=1)) for run in scan.runs)
    sc = None if scan.sc is None else scan.sc[edges]
    return replace(scan, fc=scan.fc[edges], sc=sc, runs=tuple(runs))


def find_components(nodes: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `nodes`, with edges from `sources` to `targets`."""
    node_count = np.concatenate([nodes, sources, targets]).max(initial=0) + 1
    edges = coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count))
    return connected_components(edges, directed=False)[1][nodes]
