"""Each model on a real cohort through the command, on the CPU and on a GPU if available."""

import sys

import torch

from benchmarks.harness import COMMAND, DATA, THREADS, BenchmarkRow, run_command
from bids_app.io.analyses import AnalysisDirectory

MODELS = {
    "abide1": ["dsbgm"],
    "cni_adhd": ["bebop"],
    "cnp_adhd": ["none", "tangent-ridge", "dsbgm"],
}
CONVERTER = DATA.parent / "tools" / "cohort_to_bids.py"


def run_analysis(bids_directory, model, device):
    """Return the cost of one analysis, and its score."""
    output_directory = bids_directory.with_name(f"{bids_directory.name} {model} {device}")
    options = "--target", "diagnosis", "--models", model, "--nprocs", THREADS, "--device", device
    cost = run_command(COMMAND, bids_directory, output_directory, "group", *options)
    if model == "none":
        return cost, ""
    analysis = AnalysisDirectory(output_directory / "group/diagnosis")
    auc = analysis.read_table("scores").set_index(["model", "metric"])["mean"][model, "auc"]
    repeat_count = analysis.read_table("predictions")["repeat"].nunique()
    return cost, f"AUC {auc:.3f} in {repeat_count} x 5 folds"


def run_benchmark(directory):
    for cohort, models in MODELS.items():
        run_command(sys.executable, CONVERTER, DATA / "cohorts" / cohort, directory / cohort)
        for model in models:
            for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
                result = run_analysis(directory / cohort, model, device)
                yield BenchmarkRow(f"`--models {model}`", cohort, device, *result)
