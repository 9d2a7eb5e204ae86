"""The group level on simulated cohorts with many participants or regions."""

import shutil

import numpy as np
import pandas as pd

from benchmarks.harness import COMMAND, THREADS, BenchmarkRow, run_command
from bids_app.io.files import write_json
from bids_app.io.tables import write_table

CASES = [  # participants, regions and options
    (1_000, 132, ()),
    (10_000, 132, ()),
    (10_000, 132, ("--models", "none")),
    (20, 100, ()),
    (20, 1_000, ()),
    (200, 400, ("--models", "bebop")),
]
VOLUME_COUNT, REPETITION_TIME, NETWORK_COUNT, SITE_COUNT = 120, 2.0, 7, 20
EFFECT = 0.15  # coupling of the first two networks in cases
# Numbers are looked up as text, since formatting them would take longer than the analysis.
QUANTIZATION_LEVELS = 10_000
FRACTION_STRINGS = np.array(
    [
        f"\t{step / QUANTIZATION_LEVELS:+.4f}"
        for step in range(-QUANTIZATION_LEVELS, QUANTIZATION_LEVELS + 1)
    ],
    bytes,
)
COUNT_STRINGS = np.array([f"\t{count}" for count in range(QUANTIZATION_LEVELS)], bytes)


def write_cohort(directory, participant_count, region_count):
    """Write each participant's signals, FC and SC, as another pipeline's derivatives."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "participant_id": [f"sub-{index:05}" for index in range(participant_count)],
            "diagnosis": np.resize(["control", "case"], participant_count),
            "site": [f"site{site}" for site in rng.integers(SITE_COUNT, size=participant_count)],
            "mean_fd": rng.uniform(0.05, 0.4, participant_count),
        }
    )
    write_table(directory / "participants.tsv", table)
    write_json(directory / "dataset_description.json", {"GeneratedBy": [{"Name": "simulation"}]})
    write_json(directory / "task-rest_bold.json", {"RepetitionTime": REPETITION_TIME})
    names = np.array([f"region{index}" for index in range(region_count)], bytes)
    for participant, diagnosis in zip(table["participant_id"], table["diagnosis"], strict=True):
        signals, sc = simulate_participant(rng, region_count, diagnosis == "case")
        bold = f"func/{participant}_task-rest_atlas-Sim_stat"
        files = {
            f"{bold}-mean_timeseries.tsv": format_fractions(signals / np.abs(signals).max()),
            f"{bold}-pearsoncorrelation_relmat.tsv": format_fractions(np.corrcoef(signals.T)),
            f"dwi/{participant}_atlas-Sim_stat-count_relmat.tsv": COUNT_STRINGS[sc],
        }
        for name, cells in files.items():
            rows = (row.tobytes().replace(b"\0", b"")[1:] for row in cells)
            path = directory / participant / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"\n".join([b"\t".join(names), *rows, b""]))


def simulate_participant(rng, region_count, is_case):
    """Return a participant's time series and streamline counts, from the same network loadings."""
    membership = np.eye(NETWORK_COUNT)[np.arange(region_count) % NETWORK_COUNT]
    loadings = membership + 0.2 * rng.standard_normal(membership.shape)
    sources = rng.standard_normal((VOLUME_COUNT, NETWORK_COUNT))
    sources[:, 0] += EFFECT * is_case * sources[:, 1]
    signals = sources @ loadings.T + rng.standard_normal((VOLUME_COUNT, region_count))
    return signals, np.exp(2 + 3 * loadings @ loadings.T).clip(max=QUANTIZATION_LEVELS - 1).astype(
        int
    )


def format_fractions(fractions):
    return FRACTION_STRINGS[np.rint((1 + fractions) * QUANTIZATION_LEVELS).astype(int)]


def run_analysis(directory, participant_count, region_count, options):
    """Return the row of one analysis."""
    write_cohort(directory / "bids", participant_count, region_count)
    arguments = "--target", "diagnosis", "--nprocs", THREADS, "--device", "cpu", *options
    cost = run_command(COMMAND, directory / "bids", directory / "out", "group", *arguments)
    report_mb = (directory / "out/group/diagnosis/report.html").stat().st_size / 1e6
    shutil.rmtree(directory)
    size = f"{participant_count:,} participants, {region_count:,} regions"
    name = " ".join(options) or "connectomap"
    return BenchmarkRow("The group level", size, name, cost, f"a report of {report_mb:.1f} MB")


def run_benchmark(directory):
    for case in CASES:
        yield run_analysis(directory / "cohort", *case)
