"""Ground-truth time series and connectomes of simulated participants.

Each regional signal is a weighted sum of independent sources: one for its network, one shared with
the homotopic region, one for each of its tracts, and one unique to it. In patients, the planted
regions have one more source in common. All regional signals have unit variance.
"""

from dataclasses import dataclass

import numpy as np
from scipy.signal import fftconvolve
from scipy.spatial.distance import cdist
from scipy.stats import gamma

from bids_app.demo.phantom import get_region_indices, load_dk82
from bids_app.models.scans import Run, Scan

GROUPS = ("control", "patient")
REPETITION_TIME = 2.5
VOLUME_COUNT = 120  # 5 min: about 50 degrees of freedom remain after the default denoising

NETWORKS = {
    "visual": "cuneus lateraloccipital lingual pericalcarine fusiform",
    "somatomotor": "precentral postcentral paracentral superiortemporal transversetemporal",
    "default": "precuneus isthmuscingulate posteriorcingulate inferiorparietal middletemporal "
    "medialorbitofrontal rostralanteriorcingulate superiorfrontal bankssts",
    "attention": "insula supramarginal caudalanteriorcingulate parsopercularis superiorparietal",
    "executive": "rostralmiddlefrontal caudalmiddlefrontal parstriangularis parsorbitalis",
    "limbic": "entorhinal parahippocampal temporalpole inferiortemporal lateralorbitofrontal "
    "frontalpole hippocampus amygdala",
    "subcortical": "thalamusproper caudate putamen pallidum accumbensarea",
}
PLANTED_REGIONS = (
    "L_caudalmiddlefrontal",
    "L_supramarginal",
    "L_lingual",
    "L_inferiortemporal",
    "R_postcentral",
    "R_middletemporal",
)
COMMISSURES = ("rostralmiddlefrontal", "superiorfrontal", "precentral", "precuneus")
ASSOCIATIONS = (
    ("caudalmiddlefrontal", "supramarginal"),
    ("lateraloccipital", "inferiortemporal"),
    ("lateralorbitofrontal", "caudate"),
    ("thalamusproper", "postcentral"),
    ("superiorparietal", "inferiorparietal"),
)
TRACTS = (
    *((f"L_{name}", f"R_{name}") for name in COMMISSURES),
    *((f"{side}_{start}", f"{side}_{end}") for start, end in ASSOCIATIONS for side in "LR"),
    ("L_parsopercularis", "L_middletemporal"),  # the arcuate, left only
)

NETWORK_WEIGHT, TRACT_WEIGHT, PLANTED_WEIGHT, UNIQUE_WEIGHT = 0.8, 0.6, 2.0, 0.7
HOMOTOPIC_WEIGHT_BY_AGE = ((20, 80), (1.2, 0.6))
LOG_STRENGTH_STD = 0.3  # of a tract's log strength, between participants
TRACT_STREAMLINES, NEARBY_STREAMLINES, DECAY_MM = 3000, 2000, 18


@dataclass(frozen=True)
class SimulatedParticipant:
    """A participant's ground truth. Regions are in the order of the DK82 table.

    Attributes
    ----------
    participant_id, group : str
        Such as `sub-01` and `control`.
    age : int
        In years.
    strengths : ndarray of shape (tracts,)
        Relative strength of each tract of `get_tract_endpoints`.
    fc : ndarray of shape (regions, regions)
        Expected correlation of `signals`.
    sc : ndarray of shape (regions, regions)
        Streamline counts: the tracts, plus a distance-dependent background that images lack.
    signals : ndarray of shape (volumes, regions)
        Regional time series with unit expected variance.
    """

    participant_id: str
    group: str
    age: int
    strengths: np.ndarray
    fc: np.ndarray
    sc: np.ndarray
    signals: np.ndarray

    def to_scan(self) -> Scan:
        """Return the participant as a model input without measurement error."""
        run = Run(self.signals, REPETITION_TIME, f"{self.participant_id}_task-rest")
        return Scan(np.corrcoef(self.signals.T), self.sc, (run,), self.participant_id)


def get_planted_indices() -> list[int]:
    """Return the indices of the regions that are coupled in patients only."""
    return get_region_indices(PLANTED_REGIONS)


def get_tract_endpoints() -> np.ndarray:
    """Return the indices of the two regions that each tract connects, as (tracts, 2)."""
    return np.array([get_region_indices(endpoints) for endpoints in TRACTS])


def simulate_cohort(
    people: int, *, seed: int = 0, volumes: int = VOLUME_COUNT
) -> list[SimulatedParticipant]:
    """Simulate regional time series, FC and SC without images.

    Parameters
    ----------
    people : int
        Number of participants. Controls and patients alternate.
    seed : int
        Random seed. A participant's data do not depend on the cohort size.
    volumes : int
        Number of time points.

    Returns
    -------
    list of SimulatedParticipant

    Examples
    --------
    >>> control, patient = simulate_cohort(2)
    >>> patient.group, patient.signals.shape
    ('patient', (120, 82))
    """
    return [_simulate_participant(number, seed, volumes) for number in range(1, people + 1)]


def _simulate_participant(number: int, seed: int, volume_count: int) -> SimulatedParticipant:
    rng = np.random.default_rng([seed, number])
    group, age = GROUPS[(number - 1) % 2], int(rng.integers(20, 81))
    strengths = rng.lognormal(0, LOG_STRENGTH_STD, len(TRACTS))
    sc = _simulate_streamline_counts(strengths, rng)
    weights = _build_source_weights(group, age, strengths)
    signals = _simulate_hemodynamic_sources(volume_count, len(weights), rng) @ weights
    return SimulatedParticipant(
        f"sub-{number:02}", group, age, strengths, weights.T @ weights, sc, signals
    )


def _build_source_weights(group: str, age: int, strengths: np.ndarray) -> np.ndarray:
    """Return (sources, regions) weights, with columns of unit length."""
    identity = np.eye(len(load_dk82().table))
    homotopic_pairs = {
        name: identity[get_region_indices([f"L_{name}", f"R_{name}"])].sum(0)
        for names in NETWORKS.values()
        for name in names.split()
    }
    networks = {
        key: np.sum([homotopic_pairs[name] for name in names.split()], axis=0)
        for key, names in NETWORKS.items()
    }
    networks["default"] = networks["default"] - networks["attention"] / 2  # they anticorrelate
    weights = np.vstack(
        [
            NETWORK_WEIGHT * np.array(list(networks.values())),
            np.interp(age, *HOMOTOPIC_WEIGHT_BY_AGE) * np.array(list(homotopic_pairs.values())),
            TRACT_WEIGHT * strengths[:, None] * identity[get_tract_endpoints()].sum(1),
            PLANTED_WEIGHT * (group == "patient") * identity[get_planted_indices()].sum(0),
            UNIQUE_WEIGHT * identity,
        ]
    )
    return weights / np.linalg.norm(weights, axis=0)


def _simulate_hemodynamic_sources(
    volume_count: int, source_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return unit-variance white noise convolved with the canonical hemodynamic response."""
    seconds = np.arange(0, 30, REPETITION_TIME)
    response = gamma.pdf(seconds, 6) - gamma.pdf(seconds, 16) / 6
    noise = rng.standard_normal((volume_count + len(response) - 1, source_count))
    return fftconvolve(noise, response[:, None] / np.linalg.norm(response), "valid", axes=0)


def _simulate_streamline_counts(strengths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    centroids = load_dk82().table[["x", "y", "z"]].to_numpy(float)
    expected = NEARBY_STREAMLINES * np.exp(-cdist(centroids, centroids) / DECAY_MM)
    expected *= rng.lognormal(0, LOG_STRENGTH_STD, expected.shape)
    expected[tuple(np.sort(get_tract_endpoints()).T)] += TRACT_STREAMLINES * strengths
    counts = np.triu(rng.poisson(expected), 1).astype(float)
    return counts + counts.T
