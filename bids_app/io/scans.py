"""The input scans of a participant, as paths and metadata. No voxel data is read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from bids_app.errors import InvalidDatasetError
from bids_app.settings import Stage

DERIVED_TYPES = {"ADC", "COLFA", "EXP", "FA", "TENSOR", "TRACEW"}  # in a sidecar's ImageType
MAX_REPETITION_SECONDS = 30  # sparse designs reach 20 s, and the fastest sequences 50 ms
MAX_ECHO_SECONDS = 0.5  # no echo or readout is as long
AXIS_KEY = "PhaseEncodingAxis"  # written by dcm2niix where the DICOM files do not give the sign
# In order of preference. Discovery sets the last for series that correct each other: their
# readout time cancels out of the correction.
READOUT_KEYS = (
    "TotalReadoutTime",
    "EffectiveEchoSpacing",
    "EstimatedTotalReadoutTime",
    "EstimatedEffectiveEchoSpacing",
    "AssumedReadoutTime",
)


@dataclass(frozen=True)
class ImageFile:
    """An image file and its sidecar metadata, inherited values included."""

    path: Path
    metadata: dict[str, Any]

    @property
    def is_derived(self) -> bool:
        """Whether this is a map that the scanner computed from a diffusion series."""
        return not DERIVED_TYPES.isdisjoint(self.metadata.get("ImageType") or [])

    def get_seconds(self, key: str, limit: float = MAX_ECHO_SECONDS, remedy: str = "") -> float:
        """Return a validated time in seconds from the sidecar.

        Parameters
        ----------
        key : str
            The metadata key, such as `EchoTime`.
        limit : float, optional
            The largest valid value. A larger one is reported as being in milliseconds.
        remedy : str, optional
            An alternative remedy, appended to the error message.
        """
        value: Any = self.metadata.get(key)
        is_number = type(value) in (int, float)
        if is_number and 0 < value <= limit:
            return float(value)
        cause = "is missing" if value is None else f"is {value!r}"
        if is_number and value > limit:
            cause += ", which must be milliseconds"
        raise InvalidDatasetError(
            f"For {self.path}, {key} {cause}. Set it in the sidecar to a number of seconds"
            + (f", {remedy}" if remedy else ".")
        )


@dataclass(frozen=True)
class FieldMap:
    """The images that measure the field for one scan.

    `phasediff` and `fieldmap` have one image, `phases` two. `epi` has the BOLD, DWI or `_epi`
    series of the group, in any phase-encoding direction, possibly with the scan itself among them.
    """

    kind: Literal["phasediff", "phases", "fieldmap", "epi"]
    images: tuple[ImageFile, ...]
    magnitude: Path | None = None


@dataclass(frozen=True, kw_only=True)
class AnatScan:
    """A T1w. `name` contains the entities of its derivatives, such as `sub-01_ses-1`."""

    stage: ClassVar[Stage] = "anat"
    name: str
    t1w: ImageFile
    lesion: Path | None = None
    # The raw T1w that defines the lesion mask's space, if `t1w` is preprocessed.
    lesion_t1w: Path | None = None
    brain_mask: Path | None = None  # from the preprocessing pipeline


@dataclass(frozen=True, kw_only=True)
class BoldRun:
    """A BOLD run, as one image for each echo.

    `space` is None for raw data. A preprocessed run is in `T1w` or in a template's space; there,
    it has an `anatomy` only to transform a lesion mask.
    """

    stage: ClassVar[Stage] = "func"
    name: str
    echoes: tuple[ImageFile, ...]
    anatomy: AnatScan | None = None
    sbref: ImageFile | None = None
    events: Path | None = None
    fieldmap: FieldMap | None = None
    space: str | None = None
    confounds: Path | None = None
    brain_mask: Path | None = None


@dataclass(frozen=True, kw_only=True)
class DwiSeries:
    """One diffusion image and its tables: FSL's pair, or MRtrix's `.b`, or both.

    `bvec_convention` is None for FSL's, and `voxel` for vectors along the voxel axes as stored.
    """

    image: ImageFile
    bval: Path | None = None
    bvec: Path | None = None
    b_table: Path | None = None
    fieldmap: FieldMap | None = None
    bvec_convention: Literal["voxel"] | None = None


@dataclass(frozen=True, kw_only=True)
class DwiScan:
    """The diffusion series of one session, which give one connectome.

    `space` is None for raw data. Preprocessed series are aligned with `anatomy` already, unless
    they came without a T1w and the raw one is needed for its lesion.
    """

    stage: ClassVar[Stage] = "dwi"
    name: str
    series: tuple[DwiSeries, ...]
    anatomy: AnatScan | None = None
    space: str | None = None
    anatomy_is_raw: bool | None = None


Scan = AnatScan | BoldRun | DwiScan


@dataclass(frozen=True)
class UnusedImage:
    """An input image that is not read. `path` is relative to the root of its dataset."""

    path: str
    reason: str


@dataclass(frozen=True)
class ParticipantScans:
    """The scans to process of the participant with this `id`, such as `sub-01`."""

    id: str
    anatomies: tuple[AnatScan, ...] = ()
    runs: tuple[BoldRun, ...] = ()
    dwis: tuple[DwiScan, ...] = ()
    unused_images: tuple[UnusedImage, ...] = ()

    @property
    def scans(self) -> tuple[Scan, ...]:
        """All scans in dependency order: T1w images first."""
        return (*self.anatomies, *self.runs, *self.dwis)
