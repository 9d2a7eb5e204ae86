"""Families of tests: the features whose p-values are corrected together."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.scan_measures import ScanMeasures
from bids_app.statistics.connectivity import EdgeFeatures, extract_fc_edges, extract_sc_edges
from bids_app.statistics.networks import assign_networks, average_networks


@dataclass(frozen=True)
class Family:
    """Features that are tested against the target, and corrected together.

    Attributes
    ----------
    name : {"edges", "networks", "whole_brain", "regions", "coupling"}
    measure : {"fc", "sc", "direction"}
    cohort : Cohort
        The scans, with the target and the nuisance terms.
    values : ndarray of shape (n_scans, n_features)
    labels : DataFrame
        The columns that identify each feature in its table.
    confounds : DataFrame, optional
        Nuisance terms of this family, in addition to the cohort's.
    edges : tuple of two ndarrays of shape (n_features,), optional
        Region indices, for the network-based statistic.
    """

    name: str
    measure: str
    cohort: Cohort
    values: np.ndarray
    labels: pd.DataFrame
    confounds: pd.DataFrame | None = None
    edges: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def table_name(self) -> str:
        """The table in `statistics/` that holds the results."""
        return self.name if self.name in ("edges", "networks") else "graph"


def iterate_edge_families(measure: str, cohort: Cohort) -> Iterator[Family]:
    """Yield the edges of FC or SC, and their means within and between networks."""
    extract_edges = extract_fc_edges if measure == "fc" else extract_sc_edges
    features = extract_edges([getattr(scan, measure) for scan in cohort.scans])
    labels = label_edges(cohort, features.edges)
    yield Family("edges", measure, cohort, features.values, labels, edges=features.edges)
    yield Family("networks", measure, cohort, *_average_networks(cohort, features))


def iterate_direction_families(
    cohort: Cohort, directions: np.ndarray, confounds: pd.DataFrame
) -> Iterator[Family]:
    """Yield the edges of antisymmetric `directions` (scans, regions, regions), and their means.

    A positive value means that the first region or network drives the second. That sign depends on
    the order of the regions, so there is no network-based statistic and no within-network mean.
    """
    rows, columns = edges = np.triu_indices(len(cohort.regions), 1)
    values = directions[:, rows, columns]
    yield Family("edges", "direction", cohort, values, label_edges(cohort, edges), confounds)
    codes = pd.factorize(assign_networks(cohort.regions))[0]
    signs = np.sign(codes[columns] - codes[rows]).astype(values.dtype)
    means, labels = _average_networks(cohort, EdgeFeatures(values * signs, (rows, columns)))
    between_mask = (labels["network_a"] != labels["network_b"]).to_numpy()
    yield Family(
        "networks", "direction", cohort, means[:, between_mask], labels[between_mask], confounds
    )


def iterate_graph_families(
    cohort: Cohort, measures: ScanMeasures, confounds: pd.DataFrame | None
) -> Iterator[Family]:
    """Yield the whole-brain graph measures, and the regional ones."""
    measures = measures.select_scans(cohort)
    for name, metrics, regions in (
        ("whole_brain", measures.whole_brain, [None]),
        ("regions", measures.regional, cohort.region_names),
    ):
        values = np.column_stack(list(metrics.values()))
        labels = pd.DataFrame(
            {"metric": np.repeat(list(metrics), len(regions)), "region": [*regions] * len(metrics)}
        )
        yield Family(name, measures.measure, cohort, values, labels, confounds)


def build_coupling_family(cohort: Cohort, measures: ScanMeasures) -> Family:
    """Return the mean coupling and that of each region."""
    measures = measures.select_scans(cohort)
    values = np.column_stack([measures.whole_brain["coupling"], measures.regional["coupling"]])
    labels = pd.DataFrame({"metric": "coupling", "region": [None, *cohort.region_names]})
    return Family("coupling", measures.measure, cohort, values, labels)


def label_edges(cohort: Cohort, edges: tuple[np.ndarray, np.ndarray]) -> pd.DataFrame:
    """Return the names `region_a` and `region_b` of each edge."""
    names = np.array(cohort.region_names, object)
    return pd.DataFrame({"region_a": names[edges[0]], "region_b": names[edges[1]]})


def _average_networks(cohort: Cohort, features: EdgeFeatures) -> tuple[np.ndarray, pd.DataFrame]:
    networks, columns = assign_networks(cohort.regions), ["network_a", "network_b"]
    if networks.isna().all() or not features.values.size:
        return features.values[:, :0], pd.DataFrame(columns=columns)
    means = average_networks(features, networks)
    return means.values, pd.DataFrame(means.pairs, columns=columns)
