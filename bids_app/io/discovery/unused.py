"""The images of a participant that no selected scan reads, each with the reason."""

from collections.abc import Collection, Iterable, Sequence

from bids_app.io.discovery.identity import RunKey, RunMatcher
from bids_app.io.discovery.layout import NIFTI_EXTENSIONS, BidsFile
from bids_app.io.discovery.raw import ANATOMICAL_SUFFIXES
from bids_app.io.hashing import collect_paths
from bids_app.io.scans import AnatScan, Scan, UnusedImage

NOT_SELECTED = "not selected by the options or the filter file"
NOT_PREPROCESSED = (
    "the run has no desc-preproc_bold NIfTI image, as after fMRIPrep with --level minimal or "
    "--level resampling"
)


def find_unused_images(
    files: Iterable[BidsFile], selected: Collection[BidsFile], scans: Sequence[Scan]
) -> list[UnusedImage]:
    """Explain each raw image among `files` that none of `scans` reads.

    `selected` has the T1w, BOLD, DWI and field map images that the options and filters accept.
    """
    used_paths = {path for scan in scans for path in collect_paths(scan)}
    images = [file for file in files if file.has_entities(extension=NIFTI_EXTENSIONS)]
    # A phase-difference map needs only one of its two magnitude images.
    used_fieldmaps = {
        frozenset(file.labels.items())
        for file in images
        if file.has_entities(datatype="fmap") and file.path in used_paths
    }
    return [
        _describe_image(file, _get_reason(file, file in selected, used_fieldmaps, scans))
        for file in images
        if file.path not in used_paths
    ]


def find_incomplete_runs(
    references: Iterable[BidsFile], files: Iterable[BidsFile], matcher: RunMatcher
) -> list[UnusedImage]:
    """List one of `references` (boldref images) for each run that `files` has no series of."""
    complete_keys = {
        matcher.get_key(file)
        for file in files
        if file.has_entities(suffix="bold", desc="preproc", extension=NIFTI_EXTENSIONS)
    }
    runs = {matcher.get_key(file): file for file in references}
    incomplete = (file for key, file in runs.items() if key not in complete_keys)
    return [_describe_image(file, NOT_PREPROCESSED) for file in incomplete]


def _describe_image(file: BidsFile, reason: str) -> UnusedImage:
    return UnusedImage(file.path.relative_to(file.root).as_posix(), reason)


def _get_reason(
    file: BidsFile, is_selected: bool, used_fieldmaps: set[RunKey], scans: Sequence[Scan]
) -> str:
    if not file.has_entities(part=(None, "mag")):
        return f"part-{file.entities['part']} is not a magnitude image"
    if not file.has_entities(desc=None, space=None):
        return "a raw image cannot have a desc or space entity"
    if file.has_entities(suffix="sbref"):
        return "not the reference of a raw BOLD run that is processed"
    if not (
        file.has_entities(datatype="fmap")
        or file.has_entities(suffix=ANATOMICAL_SUFFIXES)
        or file.has_entities(datatype="func", suffix="bold")
        or file.has_entities(datatype="dwi", suffix="dwi")
    ):
        return f"no step reads {file.path.parent.name}/*_{file.suffix} images"
    if not is_selected:
        return NOT_SELECTED
    if file.has_entities(datatype="fmap"):
        if frozenset(file.labels.items()) in used_fieldmaps:
            return "the field map needs only its other images"
        return "not the field map of any processed raw scan (see IntendedFor or B0FieldSource)"
    if file.has_entities(suffix=ANATOMICAL_SUFFIXES):
        names = sorted(scan.t1w.path.name for scan in scans if isinstance(scan, AnatScan))
        return f"the anatomy is taken from {', '.join(names)}" if names else "no scan needs it"
    return "its preprocessed version is used instead"
