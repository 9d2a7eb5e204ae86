"""Discovery by file name of connectomes from connectomap, XCP-D, giga_connectome and QSIRecon.

Only the selected participants' directories are listed: an index by pybids would take several times
as long as reading every connectome.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bids_app.io.connectomes.cifti import CIFTI_EXTENSIONS
from bids_app.io.connectomes.matrices import list_mat_connectomes
from bids_app.io.description import get_pipeline_name, read_description
from bids_app.io.names import build_name, get_suffix, parse_name
from bids_app.io.records import ProvenanceRecord
from bids_app.settings import Stage

# Entities that describe the processing of a run; the others identify the run.
GRID_ENTITIES = ("space", "cohort", "res")  # XCP-D puts `den` on only some files of a run
DERIVATIVE_ENTITIES = (
    *GRID_ENTITIES,
    *("den", "hash", "atlas", "seg", "stat", "meas", "measure", "model", "desc"),
)
CORRELATION_STAT = re.compile(r"(pearson)?(correlation)?(fisher)?z?")
EXTENSIONS = (".tsv", ".mat", *CIFTI_EXTENSIONS)
SIGNAL_STATS = ("mean", "trimmedmean")
# The `--sc-measure` of each name of connectomap and of QSIRecon (MRtrix3, DSI Studio), in order of
# preference.
SC_MEASURES = {
    "count": "count",
    "sift_radius2_count": "weight",
    **dict.fromkeys(["radius2_count", "count_end", "count_pass"], "count"),
    **dict.fromkeys(["density", "sift_invnodevol_radius2_count"], "density"),
    "weight": "weight",
    **dict.fromkeys(["meanlength", "radius2_meanlength"], "meanlength"),
    "meanfa": "meanfa",
}
AUTO_SC_MEASURES = ("count", "weight", "density")  # the others do not measure strength
SUBSAMPLED_DESC = re.compile(r"\d+volumes")  # XCP-D's extra matrices from a part of the run
# QSIRecon's `connectivity`; QSIPrep up to 0.20 named the workflow, as in `msmtconnectome`.
MAT_ENDINGS = ("connectivity.mat", "connectome.mat", "network.mat")
StageRunKey = tuple[str, str]  # a run's stage and name


@dataclass(frozen=True)
class RunFiles:
    """The files that one pipeline wrote for one run on one atlas.

    `method` is the denoising (`desc`, `hash`) of FC, or the measure and then the workflow of SC;
    `grid` is the space and resolution. `paths` has the matrix under `matrix`, and signals
    under their statistic. `record` is None for other pipelines than connectomap.
    """

    root: Path
    pipeline: str
    stage: Stage
    name: str
    atlas: str
    method: str
    grid: str
    paths: dict[str, Path]
    record: ProvenanceRecord | None = None

    @property
    def key(self) -> StageRunKey:
        """The stage and the name, which all versions of a run share."""
        return self.stage, self.name

    @cached_property
    def entities(self) -> dict[str, str]:
        """The entities that name the run."""
        return parse_name(self.name)

    @property
    def measure(self) -> str:
        """The pipeline's name of the SC measure."""
        return self.method.split()[0]

    @property
    def path(self) -> Path:
        """The matrix, or the signals where there is none."""
        return self.paths.get("matrix") or min(self.paths.values())


def list_dataset_roots(roots: list[Path]) -> list[Path]:
    """Return the unique dataset roots, including QSIRecon's nested dataset for each workflow."""
    derived = (root for root in roots if get_pipeline_name(root) or not read_description(root))
    nested = [path for root in derived for path in sorted(root.glob("derivatives/qsirecon-*/"))]
    return list(dict.fromkeys(root.resolve() for root in roots + nested))


def find_runs(root: Path, participants: list[str]) -> list[RunFiles]:
    """Return the runs that have a connectome or regional signals in one dataset."""
    pipeline = root.name if root.name.startswith("qsirecon-") else get_pipeline_name(root)
    runs: dict[tuple, RunFiles] = {}
    for stage, path in _list_files(root, participants):
        entities = parse_name(path.name)
        name = build_name(entities, DERIVATIVE_ENTITIES)
        grid = "_".join(entities[key] for key in GRID_ENTITIES if key in entities)
        for atlas, method, role in _iterate_contents(stage, path, entities):
            key = stage, name, atlas, method, grid
            paths = runs.setdefault(key, RunFiles(root, pipeline, *key, {})).paths
            if role not in paths or not path.name.endswith(CIFTI_EXTENSIONS):  # a TSV is preferred
                paths[role] = path
    return list(runs.values())


def drop_concatenations(runs: list[RunFiles]) -> list[RunFiles]:
    """Drop XCP-D's concatenations of runs that are also present, which would count twice."""
    concatenations = {
        (run.root, build_name(run.entities, dropped))
        for run in runs
        for dropped in ({"run"}, {"dir"}, {"run", "dir"})
        if run.stage == "func" and dropped <= run.entities.keys()
    }
    return [run for run in runs if (run.root, run.name) not in concatenations]


def _list_files(root: Path, participants: list[str]) -> Iterator[tuple[Stage, Path]]:
    for participant in participants:
        for directory, children, names in os.walk(root / participant, followlinks=True):
            children[:] = sorted(c for c in children if c in ("func", "dwi") or c[:4] == "ses-")
            stage: Stage = "func" if directory.endswith("func") else "dwi"
            for name in sorted(names) if directory.endswith(stage) else ():
                if name.startswith("sub-") and name.endswith(EXTENSIONS):
                    yield stage, Path(directory, name)


def _iterate_contents(
    stage: Stage, path: Path, entities: dict[str, str]
) -> Iterator[tuple[str, str, str]]:
    """Yield the atlas, the method and the role of each connectome or signals in a file."""
    atlas, desc = entities.get("atlas") or entities.get("seg"), entities.get("desc", "")
    stat = (entities.get("stat") or entities.get("meas") or entities.get("measure", "")).lower()
    is_matrix = path.name.endswith(("_relmat.tsv", "_conmat.tsv", ".pconn.nii"))
    is_series = path.name.endswith(("_timeseries.tsv", ".ptseries.nii"))
    if stage == "dwi" and path.name.endswith(MAT_ENDINGS):
        workflow = get_suffix(path.name).removesuffix("connectivity")
        for name, measure in list_mat_connectomes(path):
            if measure in SC_MEASURES:
                yield name, f"{measure} {workflow}".strip(), "matrix"
    elif atlas and stage == "dwi" and is_matrix and stat in SC_MEASURES:
        yield atlas, f"{stat} {desc}".strip(), "matrix"
    elif atlas and stage == "func" and not SUBSAMPLED_DESC.fullmatch(desc):
        method = f"{desc} hash-{entities['hash']}".strip() if "hash" in entities else desc
        if is_matrix and CORRELATION_STAT.fullmatch(stat):
            yield atlas, method, "matrix"
        elif is_series and (stat or "mean") in SIGNAL_STATS:
            yield atlas, method, stat or "mean"
