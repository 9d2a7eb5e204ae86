"""Error rates and power of the group tests on real FC, for docs/methods/statistics.md.

python -m benchmarks.validation.statistics {errors,power} [DESIGN or COHORT ...]
"""

import sys
from itertools import count

import numpy as np
import pandas as pd
from bct import nbs_bct
from scipy import sparse, stats
from scipy.spatial.distance import squareform

from benchmarks.harness import DATA
from benchmarks.models.real_cohorts import load_real_cohort
from bids_app.statistics.connectivity import extract_fc_edges
from bids_app.statistics.design import build_design
from bids_app.statistics.glm import fit_glm

ALPHA = 0.05
PERMUTATION_COUNT = 99

NULL_DRAW_COUNT = 500
NULL_REGION_COUNT = 30
SEGMENT_COUNT = 3  # consecutive parts of a run, which serve as sessions or as family members
SITE_SIZES = np.array([40, 20, 12, 8])
SITE_SCALES = np.array([1, 1.5, 2, 3])  # multiply the real SD
SITE_CASE_FRACTIONS = np.array([0.2, 0.25, 0.4, 0.5])
CASE_SCALES = {"case_sd_1.1": 1.1, "case_sd_1.5": 1.5}
# Designs whose participants have several observations, with the cases' SD multiplied as well.
CASE_SCALES |= {"families_sd_1.5": 1.5, "group_by_time_sd_1.5": 1.5}
DESIGNS = (
    *("two_groups", "three_groups", "numeric", "session_counts", "families", "within_families"),
    *("pre_post", "group_by_time", *CASE_SCALES),
)

POWER_DRAW_COUNT = 100
POWER_PERMUTATION_COUNT = 199
POWER_REGION_COUNT = 100
POWER_PARTICIPANT_COUNT = 80
NBS_THRESHOLDS = (2.0, 2.5, 3.0, 3.25, 3.5, 3.75, 4.0, 4.25)
NBS_NULL_COUNT = 1000
EFFECT_SIZES = {"clique of 10": 0.6, "clique of 20": 0.45, "star of 20": 0.65, "tree of 15": 0.7}
POWER_COHORTS = ("abide1", "cnp_adhd")


def load_segments():
    """Return the edges (participants, segments, edges) and phenotypes of ABIDE's largest sites."""
    scans, table = load_real_cohort(DATA, "abide1")
    table = table[table["site"].isin(table["site"].value_counts().index[: len(SITE_SIZES)])]
    regions = np.random.default_rng(0).permutation(len(scans[0].fc))[:NULL_REGION_COUNT]
    matrices = [
        np.corrcoef(segment.T)
        for row in table.index
        for segment in np.array_split(scans[row].runs[0].signals[:, regions], SEGMENT_COUNT)
    ]
    values = extract_fc_edges(matrices).values
    return values.reshape(len(table), SEGMENT_COUNT, -1), table.reset_index(drop=True)


def draw_null_study(name, segments, table, rng):
    """Return features and a design whose tested term is random within each site."""
    site_rows = table.groupby("site").indices
    site_rows = sorted(site_rows.values(), key=len, reverse=True)
    rows = np.concatenate(
        [rng.permutation(rows)[:size] for rows, size in zip(site_rows, SITE_SIZES, strict=True)]
    )
    sites = np.repeat(np.arange(len(SITE_SIZES)), SITE_SIZES)
    groups = (rng.random(len(rows)) < SITE_CASE_FRACTIONS[sites]).astype(int)
    scales = SITE_SCALES[sites] * np.where(groups, CASE_SCALES.get(name, 1), 1)
    name = name.split("_sd_")[0]
    means = np.stack([np.nanmean(segments[rows], axis=(0, 1)) for rows in site_rows])
    values = means[sites, None] + scales[:, None, None] * (segments[rows] - means[sites, None])

    counts = {"pre_post": 2, "group_by_time": 2, "session_counts": 3 - 2 * groups}.get(name, 1)
    if name.endswith("families"):
        counts = rng.integers(1, SEGMENT_COUNT + 1, len(rows))
    units = np.repeat(np.arange(len(rows)), counts)
    sessions = pd.Series(units).groupby(units).cumcount().to_numpy()
    target = groups[units]
    if name == "three_groups":
        target = target + (rng.random(len(units)) < 0.4)
    elif name == "within_families":
        target = rng.random(len(units)) < SITE_CASE_FRACTIONS[sites[units]]
    elif name == "pre_post":
        target = sessions ^ rng.integers(2, size=len(rows))[units]
    elif name == "group_by_time":
        target = sessions
    design = build_design(
        rng.normal(size=len(units)) * (1 + sites) if name == "numeric" else target.astype(str),
        None if name.endswith("families") else units,
        confounds=table[["age", "mean_fd"]].iloc[rows[units]].reset_index(drop=True),
        sites=sites[units],
        families=units,
        interaction=groups[units].astype(str) if name == "group_by_time" else None,
    )
    return values[units, sessions], design


def print_error_rates(names):
    """Print the rate of p <= 0.05 per edge, and that of any corrected p <= 0.05 per study."""
    segments, table = load_segments()
    edges = np.triu_indices(NULL_REGION_COUNT, 1)
    for name in names or DESIGNS:
        rng, rates = np.random.default_rng([1, DESIGNS.index(name)]), {}
        for seed in range(NULL_DRAW_COUNT):
            study = draw_null_study(name, segments, table, rng)
            results = fit_glm(*study, PERMUTATION_COUNT, seed, edges=edges).table
            for test, rows in results.groupby("test"):
                rejected = rows[["p", "p_fwe", "p_nbs"]].to_numpy() <= ALPHA
                row = [rejected[:, 0].mean(), *rejected[:, 1:].any(axis=0)]
                rates.setdefault(test, []).append(row)
        for test, rows in rates.items():
            print(name, test, "p, p_fwe, p_nbs:", np.mean(rows, axis=0).round(3), flush=True)


def draw_subnetwork(shape, rng):
    """Return the mask of the edges of a subnetwork on random regions."""
    kind, _, size = shape.split()
    size, regions = int(size), rng.permutation(POWER_REGION_COUNT)
    adjacency = np.zeros((POWER_REGION_COUNT, POWER_REGION_COUNT), bool)
    if kind == "clique":
        adjacency[np.ix_(regions[:size], regions[:size])] = True
    else:
        parents = 0 if kind == "star" else rng.integers(np.arange(1, size + 1))
        adjacency[regions[parents], regions[1 : size + 1]] = True
    return squareform(adjacency | adjacency.T, checks=False)


def measure_extents(features, groups):
    """Return the size of each edge's component at `NBS_THRESHOLDS`, as in bctpy's two-sided NBS."""
    t = np.abs(stats.ttest_ind(features[groups == 1], features[groups == 0]).statistic)
    endpoints = np.array(np.triu_indices(POWER_REGION_COUNT, 1))
    extents = np.zeros((len(NBS_THRESHOLDS), len(t)), int)
    for row, threshold in zip(extents, NBS_THRESHOLDS, strict=True):
        edges = endpoints[:, t > threshold]
        graph = sparse.csr_array((np.ones(edges.shape[1]), edges), (POWER_REGION_COUNT,) * 2)
        components = sparse.csgraph.connected_components(graph, directed=False)[1][edges[0]]
        row[t > threshold] = np.bincount(components)[components]
    return extents


def check_extents(features, groups):
    """Assert that `measure_extents`, which replaces bctpy for speed, finds bctpy's components."""
    matrices = np.dstack([squareform(row) for row in features])
    _, labels, _ = nbs_bct(matrices[..., groups == 1], matrices[..., groups == 0], 2.5, k=1)
    labels = squareform(labels, checks=False).astype(int)
    extents = measure_extents(features, groups)[NBS_THRESHOLDS.index(2.5)]
    np.testing.assert_array_equal(extents, np.bincount(labels)[labels] * (labels > 0))


def print_power(cohorts):
    """Print the fraction of studies in which any planted edge is significant."""
    groups = np.arange(POWER_PARTICIPANT_COUNT) % 2
    design = build_design(groups.astype(str))
    for cohort in cohorts or POWER_COHORTS:
        rng = np.random.default_rng(1)
        fc = np.array([scan.fc for scan in load_real_cohort(DATA, cohort)[0]])
        complete_regions = np.flatnonzero(np.isnan(fc).all(axis=1).mean(axis=0) < 0.05)
        regions = rng.permutation(complete_regions)[:POWER_REGION_COUNT]
        features = extract_fc_edges(fc[:, regions][:, :, regions])
        values = features.values[np.isfinite(features.values).all(axis=1)]
        samples = (values[rng.permutation(len(values))[: len(groups)]] for _ in count())
        check_extents(next(samples), groups)
        null = [measure_extents(next(samples), groups).max(axis=1) for _ in range(NBS_NULL_COUNT)]
        critical_extents = np.quantile(null, 1 - ALPHA, axis=0, method="higher")
        for shape, effect_size in EFFECT_SIZES.items():
            detections = []
            for seed in range(POWER_DRAW_COUNT):
                mask = draw_subnetwork(shape, rng)
                study = next(samples) + effect_size * np.outer(groups, mask * values.std(axis=0))
                result = fit_glm(study, design, POWER_PERMUTATION_COUNT, seed, edges=features.edges)
                extents = measure_extents(study, groups)[:, mask].max(axis=1)
                p_values = result.table[["p_fwe", "p_nbs"]][mask].min()
                detections.append([*(p_values <= ALPHA), *(extents > critical_extents)])
            p_fwe, p_nbs, *fixed = np.mean(detections, axis=0)
            print(
                f"{cohort}, {shape}: p_fwe {p_fwe:.2f}, p_nbs {p_nbs:.2f}, "
                f"NBS {max(fixed):.2f} at t > {NBS_THRESHOLDS[np.argmax(fixed)]}",
                flush=True,
            )


if __name__ == "__main__":
    {"errors": print_error_rates, "power": print_power}[sys.argv[1]](sys.argv[2:])
