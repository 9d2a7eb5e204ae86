"""Association of field maps with the scans that they correct."""

import logging
import re
from collections.abc import Sequence

from bids_app.errors import InvalidDatasetError, MissingInputError
from bids_app.io.discovery.layout import BidsFile
from bids_app.io.names import get_suffix, parse_name, split_extension
from bids_app.io.scans import AXIS_KEY, READOUT_KEYS, FieldMap, ImageFile

REMEDY = "Correct the link, or use --ignore fieldmaps."
ASSUMED_READOUT_SECONDS = 0.05
EPI_SUFFIXES = ("epi", "bold", "dwi", "sbref")
LinkKey = tuple[str, frozenset[tuple[str, str]]]  # a suffix and unordered entities

log = logging.getLogger(__name__)


def find_fieldmap(
    scan: BidsFile, images: Sequence[BidsFile], fieldmaps: Sequence[BidsFile]
) -> FieldMap | None:
    """Return the field map of a scan, or None if it has none.

    `B0FieldSource` takes precedence over `IntendedFor`. Diffusion series of one session with
    opposite phase encodings need no link.

    Parameters
    ----------
    scan : BidsFile
        A BOLD or diffusion image.
    images : sequence of BidsFile
        All raw images of the participant.
    fieldmaps : sequence of BidsFile
        The images in `fmap/` that the filter file selects.
    """
    images = [image for image in images if not _is_derived_map(image)]
    if scan not in images:
        return None
    linked = _find_by_identifier(scan, images) or [
        image for image in fieldmaps if _get_link_key(scan.path.name) in _get_intended_keys(image)
    ]
    if linked:
        rejected = {image for image in images if image.has_entities(datatype="fmap")} - {*fieldmaps}
        return _build_fieldmap([image for image in linked if image not in rejected], images)
    if series := _find_opposite_series(scan, images):
        return FieldMap("epi", tuple(_assume_readout_time(image.image_file) for image in series))
    _check_links(scan, fieldmaps)
    return None


def warn_about_broken_links(fieldmaps: Sequence[BidsFile]) -> None:
    """Log a warning for each `IntendedFor` entry whose image does not exist."""
    for fieldmap, link in _find_broken_links(fieldmaps):
        log.warning("%s is intended for %s, which does not exist.", fieldmap.path, link)


def _find_by_identifier(scan: BidsFile, images: Sequence[BidsFile]) -> list[BidsFile]:
    names = _get_metadata_list(scan, "B0FieldSource")
    for name in names:
        group = [
            image for image in images if name in _get_metadata_list(image, "B0FieldIdentifier")
        ]
        if group:
            # Converters often give each session's field map the same identifier.
            return [image for image in group if image.is_same_session(scan)] or group
    if names:
        raise MissingInputError(
            f"{scan.path} has B0FieldSource {names[0]!r}, but no image of its participant has "
            f"that B0FieldIdentifier. {REMEDY}"
        )
    return []


def _find_opposite_series(scan: BidsFile, images: Sequence[BidsFile]) -> list[BidsFile]:
    """Return the session's diffusion series, if one may be encoded opposite to `scan`."""
    directions = {
        image: str(direction)
        for image in images
        if image.has_entities(suffix="dwi") and image.is_same_session(scan)
        if (direction := image.image_file.metadata.get("PhaseEncodingDirection"))
        or (direction := image.image_file.metadata.get(AXIS_KEY))
    }
    if scan not in directions:
        return []
    coaxial = [image for image in directions if directions[image][0] == directions[scan][0]]
    is_signed = all("PhaseEncodingDirection" in image.image_file.metadata for image in coaxial)
    polarity_count = len({directions[image] for image in coaxial}) if is_signed else len(coaxial)
    return list(directions) if polarity_count > 1 else []


def _assume_readout_time(source: ImageFile) -> ImageFile:
    if source.metadata.keys() & READOUT_KEYS:
        return source
    return ImageFile(source.path, source.metadata | {READOUT_KEYS[-1]: ASSUMED_READOUT_SECONDS})


def _check_links(scan: BidsFile, fieldmaps: Sequence[BidsFile]) -> None:
    """Raise if a broken `IntendedFor` entry may refer to `scan`, which has no field map."""
    for fieldmap, link in _find_broken_links(fieldmaps):
        if fieldmap.is_same_session(scan) and _get_link_stem(link).endswith(scan.suffix):
            raise MissingInputError(
                f"{fieldmap.path} is intended for {link}, which does not exist, and "
                f"{scan.path.name} has no field map. {REMEDY}"
            )


def _build_fieldmap(linked: Sequence[BidsFile], images: Sequence[BidsFile]) -> FieldMap | None:
    series = [image for image in linked if image.has_entities(suffix=EPI_SUFFIXES)]
    if any(image.has_entities(suffix="epi") for image in series) or len(series) > 1:
        return FieldMap("epi", tuple(image.image_file for image in series))
    for image in linked:
        siblings = {
            other.entities.get("suffix"): other
            for other in images
            if other.has_entities(datatype="fmap") and other.matches(image, "echo")
        }
        magnitudes = (siblings.get(name) for name in ("magnitude", "magnitude1", "magnitude2"))
        magnitude = next((file.path for file in magnitudes if file), None)
        if image.has_entities(suffix=("phasediff", "fieldmap")):
            return FieldMap(image.entities["suffix"], (image.image_file,), magnitude)
        if image.has_entities(suffix=("phase1", "phase2")):
            if not {"phase1", "phase2"} <= siblings.keys():
                raise InvalidDatasetError(f"{image.path} lacks the other phase image. {REMEDY}")
            phases = (siblings["phase1"].image_file, siblings["phase2"].image_file)
            return FieldMap("phases", phases, magnitude)
    return FieldMap("epi", (series[0].image_file,)) if series else None


def _find_broken_links(fieldmaps: Sequence[BidsFile]) -> list[tuple[BidsFile, str]]:
    """Return each `IntendedFor` that names no file of the participant, of any data type."""
    directories = {file.root / file.path.relative_to(file.root).parts[0] for file in fieldmaps}
    patterns = ("*/*.nii*", "ses-*/*/*.nii*")
    paths = (path for root in directories for pattern in patterns for path in root.glob(pattern))
    existing_keys = {_get_link_key(path.name) for path in paths}
    return [
        (fieldmap, link)
        for fieldmap in fieldmaps
        for link in _get_metadata_list(fieldmap, "IntendedFor")
        if _get_link_key(link) not in existing_keys
    ]


def _get_intended_keys(fieldmap: BidsFile) -> set[LinkKey]:
    return set(map(_get_link_key, _get_metadata_list(fieldmap, "IntendedFor")))


def _get_link_key(link: str) -> LinkKey:
    """Return a key that ignores `echo` and `part`: all images of a run have the same distortion."""
    stem = _get_link_stem(link)
    entities = parse_name(stem).items()
    return get_suffix(stem), frozenset(item for item in entities if item[0] not in ("echo", "part"))


def _get_metadata_list(file: BidsFile, key: str) -> list[str]:
    value = file.image_file.metadata.get(key) or []
    return list(map(str, value)) if isinstance(value, list) else [str(value)]


def _get_link_stem(link: str) -> str:
    """Return the file name of a path or a BIDS URI, without its extension."""
    return split_extension(re.split(r"[/\\:]", link.strip())[-1])[0]


def _is_derived_map(image: BidsFile) -> bool:
    return image.has_entities(suffix="dwi") and image.image_file.is_derived
