"""The file names of participant-level derivatives, and their writer."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_app.errors import UnusableDataError
from bids_app.imaging.volume import Volume
from bids_app.io.files import read_json, write_json
from bids_app.io.names import parse_ids, split_extension
from bids_app.settings import Stage

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1


class OutputSuffix(StrEnum):
    """The part of each derivative's file name that follows the scan's entities."""

    T1W = "desc-preproc_T1w.nii.gz"
    BRAIN_MASK = "desc-brain_mask.nii.gz"
    TISSUE = "dseg.nii.gz"
    TISSUE_NAMES = "dseg.tsv"
    REGIONS = "atlas-{atlas}_dseg.nii.gz"
    T1W_IN_TEMPLATE = "space-{space}_desc-preproc_T1w.nii.gz"
    TO_TEMPLATE = "from-T1w_to-{space}_mode-image_xfm.h5"
    FROM_TEMPLATE = "from-{space}_to-T1w_mode-image_xfm.h5"

    BOLD_REFERENCE = "desc-coreg_boldref.nii.gz"
    BOLD_TO_T1W = "from-boldref_to-T1w_mode-image_xfm.txt"
    CONFOUNDS = "desc-confounds_timeseries.tsv"
    MEAN_SIGNALS = "atlas-{atlas}_stat-mean_timeseries.tsv"
    TRIMMED_SIGNALS = "atlas-{atlas}_stat-trimmedmean_timeseries.tsv"
    COVERAGE = "atlas-{atlas}_stat-coverage_bold.tsv"
    FC = "atlas-{atlas}_stat-pearsoncorrelation_relmat.tsv"
    PARTIAL_FC = "atlas-{atlas}_stat-partialcorrelation_relmat.tsv"
    ALFF = "atlas-{atlas}_stat-alff_bold.tsv"
    REHO = "atlas-{atlas}_stat-reho_bold.tsv"
    CLEAN_BOLD = "space-{space}_desc-denoised_bold.nii.gz"
    PREPROC_BOLD = "space-{space}_desc-preproc_bold.nii.gz"
    PREPROC_BOLD_MASK = "space-{space}_desc-brain_mask.nii.gz"
    PREPROC_BOLD_REFERENCE = "space-{space}_boldref.nii.gz"

    DWI_TO_T1W = "from-dwiref_to-T1w_mode-image_xfm.txt"
    FA = "model-tensor_param-fa_dwimap.nii.gz"
    SC_COUNT = "atlas-{atlas}_stat-count_relmat.tsv"
    SC_DENSITY = "atlas-{atlas}_stat-density_relmat.tsv"
    SC_LENGTH = "atlas-{atlas}_stat-meanlength_relmat.tsv"
    SC_WEIGHT = "atlas-{atlas}_stat-weight_relmat.tsv"
    SC_FA = "atlas-{atlas}_stat-meanfa_relmat.tsv"
    TRACTOGRAM = "desc-probabilistic_tractogram.tck"
    STREAMLINE_WEIGHTS = "desc-probabilistic_streamlineweights.txt"
    # `space_entity` is `space-<label>_`, or empty in the scan's own space.
    PREPROC_DWI = "{space_entity}desc-preproc_dwi.nii.gz"
    PREPROC_BVAL = "{space_entity}desc-preproc_dwi.bval"
    PREPROC_BVEC = "{space_entity}desc-preproc_dwi.bvec"
    PREPROC_B_TABLE = "{space_entity}desc-preproc_dwi.b"
    DWI_MASK = "{space_entity}desc-brain_mask.nii.gz"
    DWI_REFERENCE = "{space_entity}dwiref.nii.gz"


def get_session_directory(root: Path, name: str) -> Path:
    """Return the directory of the scan with entities `name`: `sub-01`, or `sub-01/ses-1`."""
    return root.joinpath(*filter(None, parse_ids(name)))


def get_report_path(root: Path, participant: str) -> Path:
    """Return the path of a participant's report."""
    return root / f"{participant}.html"


def get_atlas_table_path(root: Path, atlas: str) -> Path:
    """Return the path of an atlas's region table. Its image has the same stem, with `.nii.gz`."""
    return root / f"atlas-{atlas}_dseg.tsv"


def get_sidecar_path(path: Path) -> Path:
    """Return the path of the JSON sidecar of `path`."""
    return path.with_name(split_extension(path.name)[0] + ".json")


def write_versioned_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` as JSON, with the current `format_version`."""
    write_json(path, {"format_version": FORMAT_VERSION} | content)


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Read the output of `write_versioned_json`, without its `format_version`."""
    content = read_json(path)
    version = content.pop("format_version", None) if isinstance(content, dict) else None
    check_format_version(path, version, FORMAT_VERSION)
    return content


def check_format_version(path: Path, version: object, max_version: int) -> None:
    """Raise `UnusableDataError` unless the format `version` of `path` is 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise UnusableDataError(
            f"{path} has format version {version}, but this connectomap reads up to "
            f"{max_version}. Upgrade to a newer connectomap, or use a new OUTPUT_DIR."
        )


@dataclass(frozen=True)
class DerivativeWriter:
    """Writer of one scan's derivatives and their sidecars.

    The `labels` of each method fill the placeholders of an `OutputSuffix`, as in
    `writer.get_path(OutputSuffix.FC, atlas="DK82")`.

    Parameters
    ----------
    root : Path
        The output directory, or a staging directory with the same layout.
    stage : {"anat", "func", "dwi"}
        The data type directory.
    name : str
        The scan's entities, such as `sub-01_task-rest`.
    provenance : dict, optional
        Settings and sources, which are added to every sidecar.
    output_paths : list of Path, optional
        The files registered so far, including sidecars.
    """

    root: Path
    stage: Stage
    name: str
    provenance: dict[str, Any] = field(default_factory=dict)
    output_paths: list[Path] = field(default_factory=list)

    def get_path(self, output: str, **labels: str) -> Path:
        """Return the path of `output`."""
        directory = get_session_directory(self.root, self.name) / self.stage
        return directory / f"{self.name}_{output.format(**labels)}"

    def register_output(
        self, output: str, metadata: dict[str, Any] | None = None, **labels: str
    ) -> Path:
        """Add `output` to `output_paths`, write its sidecar, and return its path."""
        path = self.get_path(output, **labels)
        write_json(get_sidecar_path(path), (metadata or {}) | self.provenance)
        self.output_paths.extend([path, get_sidecar_path(path)])
        return path

    def write_volume(
        self, output: str, volume: Volume, metadata: dict[str, Any] | None = None, **labels: str
    ) -> None:
        """Write an image."""
        from bids_app.io.images import write_volume

        repetition_time = (metadata or {}).get("RepetitionTime")
        write_volume(self.register_output(output, metadata, **labels), volume, repetition_time)

    def write_table(
        self,
        output: str,
        table: "pd.DataFrame",
        metadata: dict[str, Any] | None = None,
        **labels: str,
    ) -> None:
        """Write a table, without its index."""
        from bids_app.io.tables import write_table

        write_table(self.register_output(output, metadata, **labels), table)

    def write_matrix(
        self,
        output: str,
        matrix: np.ndarray,
        names: list[str],
        metadata: dict[str, Any] | None = None,
        **labels: str,
    ) -> None:
        """Write a connectivity matrix, with region names on both axes."""
        from bids_app.io.tables import write_matrix

        write_matrix(self.register_output(output, metadata, **labels), matrix, names)
