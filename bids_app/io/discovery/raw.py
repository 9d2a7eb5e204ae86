"""The scans of a participant in a raw dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bids_validator import BIDSValidator

from bids_app.errors import InvalidDatasetError
from bids_app.io.discovery.fieldmap_links import find_fieldmap
from bids_app.io.discovery.identity import get_run_name, get_scan_name, get_session_name, group_by
from bids_app.io.discovery.layout import BidsFile
from bids_app.io.scans import AnatScan, BoldRun, DwiScan, DwiSeries, FieldMap

ANATOMICAL_SUFFIXES = ("T1w", "UNIT1")  # UNIT1 is the T1-weighted image of MP2RAGE


@dataclass(frozen=True)
class RawImages:
    """All of a participant's magnitude `images`, and those T1w and field maps that may be used."""

    images: Sequence[BidsFile]
    t1ws: Sequence[BidsFile]
    fieldmaps: Sequence[BidsFile] | None

    def find_anatomy(self, scan: BidsFile) -> AnatScan | None:
        """Return the T1w to register `scan` to."""
        if not (t1w := find_nearest_t1w(scan, self.t1ws)):
            return None
        lesions = [
            file
            for file in self.images
            if file.has_entities(datatype="anat", suffix=("roi", "mask"))
            and "label-lesion" in file.path.name.lower()
            and file.path.parent == t1w.path.parent
        ]
        matching_lesions = [file for file in lesions if file.matches(t1w, "label")] or lesions
        return AnatScan(
            name=get_session_name(t1w),
            t1w=t1w.image_file,
            lesion=matching_lesions[0].path if matching_lesions else None,
        )

    def find_lesion_anatomy(self, image: BidsFile) -> AnatScan | None:
        """Return a T1w with a lesion mask, from an image's session, or any if that has no T1w."""
        session_t1ws = [t1w for t1w in self.t1ws if t1w.is_same_session(image)]
        anatomies = map(self.find_anatomy, session_t1ws or self.t1ws)
        return next((anatomy for anatomy in anatomies if anatomy and anatomy.lesion), None)

    def build_bold_run(self, echoes: Sequence[BidsFile]) -> BoldRun:
        """Return the run that has these echoes."""
        first = echoes[0]
        sbrefs = (file for file in self.images if file.has_entities(suffix="sbref"))
        return BoldRun(
            name=get_run_name(first),
            echoes=tuple(echo.image_file for echo in echoes),
            anatomy=self.find_anatomy(first),
            sbref=next((sbref.image_file for sbref in sbrefs if sbref.matches(first)), None),
            events=first.find_associated_file("events", ".tsv"),
            fieldmap=self._find_fieldmap(first),
        )

    def build_dwi_scan(self, series: Sequence[BidsFile]) -> DwiScan:
        """Return the scan that has these series."""
        return DwiScan(
            name=get_scan_name(series),
            series=tuple(build_dwi_series(image, self._find_fieldmap(image)) for image in series),
            anatomy=self.find_anatomy(series[0]),
        )

    def _find_fieldmap(self, scan: BidsFile) -> FieldMap | None:
        return None if self.fieldmaps is None else find_fieldmap(scan, self.images, self.fieldmaps)


def find_nearest_t1w(scan: BidsFile, t1ws: Iterable[BidsFile]) -> BidsFile | None:
    """Return the first T1w of the scan's session, else of its participant.

    Images with a contrast agent come last, and a T1w comes before a UNIT1.
    """
    return min(
        t1ws,
        key=lambda t1w: (
            not t1w.has_entities(hash=scan.entities.get("hash")),
            not t1w.is_same_session(scan),
            not t1w.has_entities(ceagent=None),
            not t1w.has_entities(suffix="T1w"),
        ),
        default=None,
    )


def build_dwi_series(image: BidsFile, fieldmap: FieldMap | None = None) -> DwiSeries:
    """Return a diffusion image with the gradient tables that apply to it."""
    return DwiSeries(
        image=image.image_file,
        bval=image.find_associated_file("dwi", ".bval"),
        bvec=image.find_associated_file("dwi", ".bvec"),
        b_table=image.find_associated_file("dwi", ".b"),
        fieldmap=fieldmap,
    )


def validate_names(images: Iterable[BidsFile]) -> None:
    """Raise if a file name is not valid BIDS, since its entities could be misinterpreted."""
    for image in images:
        if not BIDSValidator().is_bids("/" + image.path.relative_to(image.root).as_posix()):
            raise InvalidDatasetError(
                f"{image.path} is not a valid BIDS name for that directory. Rename it, or use "
                "--skip-bids-validation."
            )


def require_unique_names(images: Iterable[BidsFile]) -> None:
    """Raise if the names of two images differ only in their extension or entity order."""
    groups = group_by(
        images, lambda image: (image.path.parent, image.suffix, frozenset(image.labels.items()))
    )
    for first, *others in groups:
        if others:
            raise InvalidDatasetError(f"Both {first.path} and {others[0].path} exist. Remove one.")
