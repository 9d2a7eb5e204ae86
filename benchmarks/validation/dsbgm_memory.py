"""Peak memory of one fold of a simulated cohort: `python -m benchmarks.validation.dsbgm_memory`.

The peak is the whole process's, with the cohort's signals, FC and SC. A network trains for one
epoch, since further ones take no more memory.
"""

import argparse
import resource
import time
from dataclasses import replace

import numpy as np

from bids_app.models.ensemble_training import TRAINING_CONFIGS
from bids_app.models.registry import REFERENCES, build_model
from bids_app.models.scans import Run, Scan
from bids_app.models.serialization import serialize_model

VOLUME_COUNT, NETWORK_COUNT = 200, 10


def simulate_scans(participant_count, region_count):
    """Yield a scan with time series, FC and SC for each participant."""
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((NETWORK_COUNT, region_count), np.float32) / 3
    for _ in range(participant_count):
        sources = rng.standard_normal((VOLUME_COUNT, NETWORK_COUNT + region_count), np.float32)
        signals = sources[:, :NETWORK_COUNT] @ loadings + sources[:, NETWORK_COUNT:]
        counts = np.triu(100 * rng.random((region_count, region_count), np.float32) ** 4, 1).round()
        yield Scan(np.corrcoef(signals.T, dtype=np.float32), counts + counts.T, (Run(signals, 2),))


def run_fold(name, task, scans):
    """Fit the model `name` to four fifths of `scans`, predict the rest, and return the model."""
    training, test = scans[: len(scans) * 4 // 5], scans[len(scans) * 4 // 5 :]
    model = build_model(name, task).fit(training, np.arange(len(training)) % 2)
    (model.predict_sc if task == "reconstruction" else model.predict)(test)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dsbgm")
    parser.add_argument("--task", default="classification", choices=REFERENCES)
    parser.add_argument("--participants", type=int, default=10_000)
    parser.add_argument("--regions", type=int, default=132)
    options = parser.parse_args()
    config = TRAINING_CONFIGS["default"]
    TRAINING_CONFIGS["default"] = replace(config, schedule=replace(config.schedule, epochs=1))
    scans = list(simulate_scans(options.participants, options.regions))
    model = run_fold(options.model, options.task, scans)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    saved_mb = sum(array.nbytes for array in serialize_model(model)[0].values()) / 2**20
    print(f"peak {peak_gb:.1f} GB, saved {saved_mb:.0f} MB, CPU {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
