"""Read access to the results of one group analysis, for its report."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.io.analyses import AnalysisDirectory
from bids_app.reports._drawing.colors import assign_colors
from bids_app.statistics.permutations import ALPHA

RECONSTRUCTION = "reconstruction"
MAIN_METRIC = {"classification": "auc", "regression": "mae"}


@dataclass
class ReportData:
    """The files of an analysis, read lazily. A missing table is an empty data frame."""

    root: Path
    analysis: AnalysisDirectory
    _tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of `analysis.json`."""
        return self.analysis.read_summary()

    @cached_property
    def quality(self) -> pd.DataFrame:
        """The analysis's quality table. Releases up to 0.2.1 stored only one, in `group/`."""
        if (table := self.analysis.read_table("quality")) is None:
            table = AnalysisDirectory(self.root / "group").read_table("quality")
        return pd.DataFrame() if table is None else table

    @cached_property
    def matrices(self) -> dict[str, np.ndarray]:
        """The cohort's mean matrices."""
        return self.analysis.read_arrays("matrices")

    @property
    def classes(self) -> list[str]:
        """The target's classes, with the positive class last; empty for regression."""
        return self.summary["classes"] or []

    @property
    def class_colors(self) -> dict[str, str]:
        """The color of each class, consistent across figures."""
        return assign_colors(self.classes)

    @property
    def main_model(self) -> str:
        """The model of the target that the headline describes."""
        return self.get_primary_model("predictions")

    @property
    def has_paper_maps(self) -> bool:
        """Whether BEBOP's maps are the distances of its paper."""
        return self.summary["steps"].get("bebop_maps", {}).get("preset") == "paper"

    @property
    def significant_regions(self) -> list[str]:
        """The regions with significant saliency in any class, in order of rank."""
        table = self.get_table("saliency")
        if "significant" not in table:
            return []
        return list(table[table["significant"]].sort_values("rank")["region"].unique())

    def select_arrows(self, table: str) -> pd.DataFrame:
        """Return the significant rows of `directions` or `network_directions`."""
        rows = self.get_table(table)
        return rows if rows.empty else rows[rows["p_fwe"] <= ALPHA]

    def get_primary_model(self, table: str) -> str:
        """Return the first requested model in `table`, or else the strongest reference."""
        available = set(self.get_table(table)["model"])
        ranked = [*self.summary["models"], "tangent-ridge", *self.summary["references"]]
        return next(name for name in ranked if name in available)

    def get_table(self, name: str) -> pd.DataFrame:
        """Return a table, by its name without the extension."""
        if name not in self._tables:
            table = self.analysis.read_table(name)
            self._tables[name] = pd.DataFrame() if table is None else table
        return self._tables[name]

    def select_rows(self, table: str, **filters: str) -> pd.DataFrame:
        """Return the rows of `table` that match `filters`, without the filter columns."""
        rows = self.get_table(table)
        if rows.empty:
            return rows
        match_mask = (rows[list(filters)] == pd.Series(filters)).all(axis=1)
        return rows[match_mask].drop(columns=list(filters))

    def select_row(self, table: str, **filters: str) -> pd.Series | None:
        """Return the first row of `table` that matches `filters`, or None."""
        rows = self.select_rows(table, **filters)
        return None if rows.empty else rows.iloc[0]

    def get_model_role(self, model: str) -> str:
        """Return the role of a model: `model`, `reference` or `confound`."""
        if model in self.summary["confounds"]:
            return "confound"
        return "reference" if model in self.summary["references"] else "model"

    def get_chance_test(self, model: str) -> pd.Series | None:
        """Return the comparison of a model of the target with chance, if there is one."""
        task = self.summary["task"]
        return self.select_row("comparisons", task=task, model=model, against="chance")

    def get_chance_p_value(self, model: str) -> float:
        """Return the p-value of a model against chance, or NaN if it was not tested."""
        test = self.get_chance_test(model)
        return np.nan if test is None else test["p"]

    def beats_chance(self, model: str) -> bool:
        """Return whether the model scores significantly above chance."""
        return bool(self.get_chance_p_value(model) < ALPHA)
