"""Read an output directory as labeled arrays and DataFrames."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bids_app.errors import MissingInputError
from bids_app.io.analyses import TEXT_COLUMNS, AnalysisDirectory, find_analyses
from bids_app.io.files import read_arrays
from bids_app.io.names import parse_name
from bids_app.io.outputs import get_atlas_table_path
from bids_app.io.records import iterate_record_paths
from bids_app.io.tables import read_derivative_table
from bids_app.settings import GroupSettings

if TYPE_CHECKING:
    from bids_app.workflows.group.group_data import GroupData

ID_COLUMNS = ["participant_id", "session_id"]


@dataclass(frozen=True, eq=False)
class Connectomes:
    """The connectomes of one atlas: one scan for each session that passed quality control.

    Attributes
    ----------
    fc : ndarray of shape (n_scans, n_regions, n_regions)
        Pearson's r; NaN where a region or the scan is missing.
    sc : ndarray of shape (n_scans, n_regions, n_regions), or None
        SC in the units of the input; None if no scan has SC.
    scans : DataFrame
        The `participant_id` and `session_id` of each scan.
    regions : list of str
        Region names, in the order of the matrices.
    """

    fc: np.ndarray
    sc: np.ndarray | None
    scans: pd.DataFrame
    regions: list[str]


class AnalysisResults(Mapping[str, pd.DataFrame]):
    """One group analysis, as a mapping from table names to DataFrames.

    A table's name is its path without `.tsv`, such as `scores` or `statistics/edges`.

    Attributes
    ----------
    path : Path
        The analysis directory, which `load_model` accepts.
    summary : dict
        The contents of `analysis.json`: target, classes, settings and software versions.
    matrices : dict of DataFrame
        Group-level matrices, such as `mean_fc`, with region names on both axes.
    harmonized : Connectomes or None
        The analyzed scans' FC, harmonized across sites by ComBat; None with a single site.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._directory = AnalysisDirectory(path)

    def __getitem__(self, name: str) -> pd.DataFrame:
        if (table := self._directory.read_table(name)) is None:
            raise KeyError(f"{self.path} has no table {name!r}; its tables are {list(self)}.")
        return table

    def __iter__(self) -> Iterator[str]:
        paths = [*self.path.glob("*.tsv"), *self.path.glob("statistics/*.tsv")]
        return (path.relative_to(self.path).with_suffix("").as_posix() for path in sorted(paths))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"AnalysisResults({self.path.name!r}, tables={list(self)})"

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self._directory.read_summary()

    @cached_property
    def matrices(self) -> dict[str, pd.DataFrame]:
        names = self["regions"]["name"]
        arrays = self._directory.read_arrays("matrices")
        return {key: pd.DataFrame(matrix, names, names) for key, matrix in arrays.items()}

    @cached_property
    def harmonized(self) -> Connectomes | None:
        path = next(self.path.glob("atlas-*_desc-combat_connectomes.npz"), None)
        return _build_connectomes(read_arrays(path)) if path else None

    def read_maps(self, stat: str) -> dict[str, pd.DataFrame]:
        """Read each scan's matrix of one kind from `maps/`.

        Parameters
        ----------
        stat : {"bebop", "direction", "confidence", "predictedsc"}
            The `stat-` entity of the files.

        Returns
        -------
        dict of DataFrame
            Matrices with region names on both axes, by scan name.
        """
        paths = sorted(self.path.glob(f"maps/*_stat-{stat}_relmat.tsv"))
        if not paths:
            raise ValueError(f"stat={stat!r} matches no file in {self.path / 'maps'}.")
        return {
            path.name.split("_atlas-")[0]: read_derivative_table(path, ["Node"]).set_index("Node")
            for path in paths
        }


class Results:
    """The contents of an output directory. Each attribute is read on first access.

    `connectomes` and `quality` are those of the latest group run. If participants were processed
    after it, they are assembled from the participant level with the default exclusion criteria.

    Attributes
    ----------
    output_dir : Path
        The output directory.
    connectomes : dict of Connectomes
        By atlas name.
    quality : DataFrame
        One row for each scan, with its QC status and metrics.
    graph_measures, coupling : DataFrame or None
        Those of the latest group run, with a row for each scan and region. A row with no `region`
        holds the whole-brain values. Each analysis has its own, under the same names.
    phenotypes : DataFrame
        One row for each analyzed session, with the targets, covariates and sites of all analyses.
        Other columns of `participants.tsv` are not copied to the output directory.
    analyses : dict of AnalysisResults
        By analysis label.
    """

    def __init__(self, output_dir: Path) -> None:
        self.output_dir = output_dir

    def __repr__(self) -> str:
        return f"Results({str(self.output_dir)!r}, analyses={list(self.analyses)})"

    @cached_property
    def analyses(self) -> dict[str, AnalysisResults]:
        return {path.name: AnalysisResults(path) for path in find_analyses(self.output_dir)}

    @cached_property
    def connectomes(self) -> dict[str, Connectomes]:
        stack_paths = self.output_dir.glob("group/atlas-*_connectomes.npz")
        atlas_paths = self.output_dir.glob(get_atlas_table_path(self.output_dir, "*").name)
        atlases = {parse_name(path.name)["atlas"] for path in [*stack_paths, *atlas_paths]}
        return {atlas: self._read_connectomes(atlas) for atlas in sorted(atlases)}

    @cached_property
    def quality(self) -> pd.DataFrame:
        path = self.output_dir / "group" / "quality.tsv"
        if self._is_current(path):
            return read_derivative_table(path, TEXT_COLUMNS)
        return self._load_participant_level(min(self.connectomes, default=None)).quality

    @cached_property
    def graph_measures(self) -> pd.DataFrame | None:
        return AnalysisDirectory(self.output_dir / "group").read_table("graph_measures")

    @cached_property
    def coupling(self) -> pd.DataFrame | None:
        return AnalysisDirectory(self.output_dir / "group").read_table("coupling")

    @cached_property
    def phenotypes(self) -> pd.DataFrame:
        tables = [pd.DataFrame(columns=ID_COLUMNS)]
        for analysis in self.analyses.values():
            scans = analysis["scans"].drop(columns=["name", "has_sc"]).dropna(axis=1, how="all")
            if "truth" in scans:  # the target may also be a column of its own, such as `site`
                scans[analysis.summary["target"]] = scans.pop("truth")
            if interaction := analysis.summary.get("interaction"):
                scans[interaction] = scans.pop("interaction")
            tables.append(scans)
        merged = pd.concat(tables).groupby(ID_COLUMNS, dropna=False, as_index=False).first()
        return merged.astype(dict.fromkeys(ID_COLUMNS, object))  # also without any session

    def _read_connectomes(self, atlas: str) -> Connectomes:
        from bids_app.io.connectomes.summaries import stack_connectomes

        path = self.output_dir / "group" / f"atlas-{atlas}_connectomes.npz"
        if self._is_current(path):
            arrays = read_arrays(path)
        else:
            stack = stack_connectomes(self._load_participant_level(atlas).full_cohort)
            arrays = {name: np.asarray(values) for name, values in stack.items()}
        return _build_connectomes(arrays)

    def _is_current(self, path: Path) -> bool:
        """Return whether the group-level file exists and no scan was processed after it."""
        return path.is_file() and all(
            record.stat().st_mtime <= path.stat().st_mtime
            for record in iterate_record_paths(self.output_dir)
        )

    def _load_participant_level(self, atlas: str | None) -> "GroupData":
        from bids_app.workflows.group.group_data import load_group_data

        settings = GroupSettings(
            bids_dir=self.output_dir, output_dir=self.output_dir, models=("none",)
        )
        return load_group_data(settings, atlas)


def _build_connectomes(arrays: dict[str, np.ndarray]) -> Connectomes:
    scans = pd.DataFrame({name: arrays[name] for name in ID_COLUMNS}, dtype=object)
    return Connectomes(
        arrays["fc"], arrays.get("sc"), scans.mask(scans == "n/a"), arrays["regions"].tolist()
    )


def load_results(output_dir: str | PathLike[str]) -> Results:
    """Open the results that either level wrote.

    Parameters
    ----------
    output_dir : str or Path
        The `OUTPUT_DIR` of a run.

    Returns
    -------
    Results
        The connectomes, phenotypes, quality table and analyses.

    Raises
    ------
    ConnectomapError
        If `output_dir` is not a derivatives dataset.

    Examples
    --------
    >>> from bids_app import load_results
    >>> results = load_results("models")
    >>> results.connectomes["Toy"].fc.shape
    (20, 12, 12)
    >>> list(results.analyses["diagnosis"]["scores"].columns)
    ['model', 'metric', 'mean', 'sd', 'ci_low', 'ci_high']
    """
    path = Path(output_dir).absolute()
    if not (path / "dataset_description.json").is_file():
        raise MissingInputError(
            f"output_dir={str(output_dir)!r} has no dataset_description.json. "
            "Pass the OUTPUT_DIR of a connectomap run."
        )
    return Results(path)
