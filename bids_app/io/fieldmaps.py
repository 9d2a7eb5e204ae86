"""Readers of field maps and phase encodings, with validation and conversion to physical units."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from bids_app.errors import InvalidDatasetError, UnusableDataError
from bids_app.imaging.distortion.displacement import PhaseEncoding
from bids_app.imaging.distortion.phase import estimate_wrapping_period
from bids_app.imaging.volume import Volume
from bids_app.io.images import open_series, read_volume
from bids_app.io.names import get_suffix, parse_name
from bids_app.io.scans import AXIS_KEY, MAX_ECHO_SECONDS, READOUT_KEYS, FieldMap, ImageFile
from bids_app.io.slices import DIRECTIONS, get_phase_axis, infer_slice_axis

REMEDY = "or pass --ignore fieldmaps to leave the distortion uncorrected."
HZ_PER_UNIT = {"Hz": 1.0, "rad/s": 1 / math.tau, "T": 42.576e6}  # the proton's gyromagnetic ratio
MIN_READOUT_SECONDS = 0.0015  # echo spacings are under 1.2 ms, and readouts several times longer
NOMINAL_READOUT_SECONDS = 0.05  # a typical value; it cancels out of an estimate from the T1w
MAX_PAIR_COSINE = 0.5  # between the encodings of a pair, which may also be at right angles
READOUT_TOLERANCE = 0.25  # readout times may differ by this fraction with the definition of a line
MAX_RADIANS = 100  # a phase image with a wider range is in arbitrary scanner units
SIEMENS_LEVELS = 4096  # one cycle spans 0 to 4096, or -4096 to 4096
ECHO_TIME_TOLERANCE = 0.1  # relative difference between the echo times of one protocol
MAX_AVERAGED_VOLUMES = 9  # robust to non-steady-state volumes, with little head motion
MIN_B0_SIGNAL_FRACTION = 0.85  # of the highest volume mean; met up to about b = 150


def read_phase_encoding(source: ImageFile) -> PhaseEncoding:
    """Return the phase encoding of an echo-planar series.

    Philips sidecars give only its axis. The sign is then taken as 1, with `is_signed` False.

    Parameters
    ----------
    source : ImageFile
        The series and its sidecar metadata.

    Returns
    -------
    PhaseEncoding
        Voxel axis, sign and total readout time in seconds.
    """
    is_signed = "PhaseEncodingDirection" in source.metadata or AXIS_KEY not in source.metadata
    direction = _get_choice(source, "PhaseEncodingDirection" if is_signed else AXIS_KEY, DIRECTIONS)
    axis, sign = "ijk".index(direction[0]), -1 if direction.endswith("-") else 1
    series, key = open_series(source.path), get_readout_key(source)
    line_count = source.metadata.get("ReconMatrixPE")  # differs from the shape of a cropped image
    echo_count = max((line_count if isinstance(line_count, int) else series.shape[axis]) - 1, 1)
    if key.endswith("EchoSpacing"):
        seconds = echo_count * source.get_seconds(key, MAX_ECHO_SECONDS / echo_count, REMEDY)
    else:
        seconds = source.get_seconds(key, MAX_ECHO_SECONDS, REMEDY)
        seconds *= echo_count if is_readout_echo_spacing(source) else 1
    return PhaseEncoding(axis, sign, seconds, series.voxel_to_world, is_signed)


def list_phase_encodings(source: ImageFile) -> list[PhaseEncoding]:
    """Return the phase encodings that the sidecar allows: both in-plane axes if it has none.

    A missing or invalid readout time is replaced by `NOMINAL_READOUT_SECONDS`.
    """
    with suppress(InvalidDatasetError):
        return [read_phase_encoding(source)]
    phase_axis = get_phase_axis(source)
    axes = sorted({0, 1, 2} - {infer_slice_axis(source)}) if phase_axis is None else [phase_axis]
    affine = open_series(source.path).voxel_to_world
    return [PhaseEncoding(axis, 1, NOMINAL_READOUT_SECONDS, affine, False) for axis in axes]


def get_readout_key(source: ImageFile) -> str:
    """Return the sidecar key of the readout time; `TotalReadoutTime` if there is none."""
    return next((key for key in READOUT_KEYS if key in source.metadata), READOUT_KEYS[0])


def is_readout_echo_spacing(source: ImageFile) -> bool:
    """Return whether the sidecar's readout time is so short that it must be the echo spacing."""
    key = get_readout_key(source)
    return key.endswith("ReadoutTime") and source.metadata[key] < MIN_READOUT_SECONDS


def check_fieldmap(fieldmap: FieldMap, scan: ImageFile) -> None:
    """Raise any error that the headers and sidecars would cause in correcting `scan`."""
    read_phase_encoding(get_linked_source(fieldmap, scan))
    if fieldmap.kind == "epi":
        list_pairs(fieldmap, scan)
        return
    if fieldmap.magnitude:
        open_series(fieldmap.magnitude)
    images = [open_series(image.path) for image in fieldmap.images]
    for source, image in zip(fieldmap.images, images, strict=True):
        if image.volume_count != 1:
            raise UnusableDataError(
                f"{source.path} has {image.volume_count} volumes. Provide a single volume, {REMEDY}"
            )
        if image.shape != images[0].shape:
            raise UnusableDataError(
                f"{fieldmap.images[0].path} and {source.path.name} differ in size: "
                f"{images[0].shape} and {image.shape}. Convert them again, {REMEDY}"
            )
    _get_hz_per_unit(fieldmap)


def list_scale_errors(fieldmap: FieldMap, scan: ImageFile) -> tuple[float, ...]:
    """Return the factors by which the sidecars suggest that the correction may be off.

    The scan's echo spacing may contradict its readout time. A direct map with two echo times may
    still hold the phase difference in radians.

    Parameters
    ----------
    fieldmap : FieldMap
    scan : ImageFile
        The series to correct.

    Returns
    -------
    tuple of float
        Multipliers of the displacement; empty if the sidecars agree within `READOUT_TOLERANCE`.
    """
    factors = []
    with suppress(InvalidDatasetError):  # these keys are not required, so may be invalid
        metadata = {key: value for key, value in scan.metadata.items() if key != READOUT_KEYS[0]}
        from_spacing = read_phase_encoding(ImageFile(scan.path, metadata)).readout_seconds
        factors.append(from_spacing / read_phase_encoding(scan).readout_seconds)
    if fieldmap.kind == "fieldmap":
        with suppress(InvalidDatasetError):
            hz_per_turn = abs(_get_hz_per_unit(replace(fieldmap, kind="phasediff")))
            factors.append(hz_per_turn / math.tau / _get_hz_per_unit(fieldmap))
    return tuple(
        factor for factor in factors if not math.isclose(factor, 1, rel_tol=READOUT_TOLERANCE)
    )


def get_linked_source(fieldmap: FieldMap, scan: ImageFile) -> ImageFile:
    """Return the field map's entry for `scan`, which may have an assumed readout time."""
    return next((image for image in fieldmap.images if image.path == scan.path), scan)


def list_pairs(fieldmap: FieldMap, scan: ImageFile) -> list[tuple[ImageFile, ImageFile]]:
    """Return the pairs of series whose encodings may differ, the most suitable first.

    Pairs within the field map precede those with `scan`. Series without a sign may be
    opposite if they share an axis. `scan` is the first of any pair that it is in.

    Parameters
    ----------
    fieldmap : FieldMap
        A field map of kind `epi`.
    scan : ImageFile
        The series to correct.

    Returns
    -------
    list of (ImageFile, ImageFile)
        At least one pair; an error is raised if there is none.
    """
    scan = get_linked_source(fieldmap, scan)
    sources = [scan, *(image for image in fieldmap.images if image is not scan)]
    encodings = {source.path: read_phase_encoding(source) for source in sources}

    def compute_cosine(pair: tuple[ImageFile, ImageFile]) -> float:
        first, second = (encodings[source.path] for source in pair)
        cosine = round(first.direction @ second.direction, 1)
        return cosine if first.is_signed and second.is_signed else -abs(cosine)

    def get_rank(pair: tuple[ImageFile, ImageFile]) -> tuple:
        same_label = get_direction_label(pair[0]) == get_direction_label(pair[1])
        return pair[0] not in fieldmap.images, compute_cosine(pair), same_label

    pairs = [pair for pair in combinations(sources, 2) if compute_cosine(pair) < MAX_PAIR_COSINE]
    if not pairs:
        raise InvalidDatasetError(
            f"{scan.path} and its field map {fieldmap.images[0].path.name} have the same "
            "phase-encoding direction, so the field cannot be estimated. Link a series with the "
            f"opposite direction, {REMEDY}"
        )
    pairs.sort(key=get_rank)
    if not _has_same_contrast(pairs[0]):
        first, second = pairs[0]
        raise UnusableDataError(
            f"{first.path} and {second.path.name} have echo times of {first.metadata['EchoTime']} "
            f"and {second.metadata['EchoTime']} s, so they differ in contrast and the field "
            f"cannot be estimated. Link field-map series of both directions, {REMEDY}"
        )
    return list(filter(_has_same_contrast, pairs))


def is_contrast_unknown(pair: tuple[ImageFile, ImageFile]) -> bool:
    """Return whether a BOLD run is paired with a series of another type, with no `EchoTime`."""
    has_echo_times = all("EchoTime" in source.metadata for source in pair)
    return _is_bold(pair[0]) != _is_bold(pair[1]) and not has_echo_times


def get_direction_label(source: ImageFile) -> str | None:
    """Return the `dir` entity of a file name, such as `AP`."""
    return parse_name(source.path.name).get("dir")


def read_field(fieldmap: FieldMap) -> tuple[Volume, float | None]:
    """Read a direct or phase-based field map in Hz.

    Parameters
    ----------
    fieldmap : FieldMap
        A field map of kind `fieldmap`, `phasediff` or `phases`.

    Returns
    -------
    field : Volume
        Off-resonance frequency in Hz, not yet unwrapped.
    period : float or None
        Wrapping period in Hz; None if the map does not wrap.
    """
    hz_per_unit = _get_hz_per_unit(fieldmap)
    if fieldmap.kind == "fieldmap":
        volume = read_volume(fieldmap.images[0].path)
        hz = volume.data * hz_per_unit
        return volume.with_data(hz), estimate_wrapping_period(hz)
    phase = _read_turns(fieldmap.images[-1])
    turns = phase.data - (_read_turns(fieldmap.images[0]).data if fieldmap.kind == "phases" else 0)
    return phase.with_data(turns * hz_per_unit), abs(hz_per_unit)


def read_magnitude(path: Path) -> Volume:
    """Read a magnitude image, or its first echo if it contains both."""
    series = open_series(path)
    return Volume(series.read(0, 1)[0], series.voxel_to_world)


def read_unweighted(source: ImageFile) -> Volume:
    """Return the median of a series' first volumes that have no diffusion weighting."""
    series = open_series(source.path)
    if _is_bold(source):
        volumes = list(series.read(0, min(MAX_AVERAGED_VOLUMES, series.volume_count)))
    else:
        volumes = []
        for _, chunk in series.iterate_chunks():
            means = [volume.mean() for volume in (*volumes, *chunk)]
            is_b0 = np.array(means) >= MIN_B0_SIGNAL_FRACTION * max(means)
            b0_volumes = islice(compress((*volumes, *chunk), is_b0), MAX_AVERAGED_VOLUMES)
            volumes = [volume.copy() for volume in b0_volumes]
    return Volume(np.median(volumes, axis=0), series.voxel_to_world)


def _get_hz_per_unit(fieldmap: FieldMap) -> float:
    """Return the Hz in one unit of a direct map, or in one turn of a phase difference."""
    first, last = fieldmap.images[0], fieldmap.images[-1]
    if fieldmap.kind == "fieldmap":
        return HZ_PER_UNIT[_get_choice(first, "Units", tuple(HZ_PER_UNIT))]
    keys = ("EchoTime", "EchoTime") if fieldmap.kind == "phases" else ("EchoTime1", "EchoTime2")
    interval = last.get_seconds(keys[1], remedy=REMEDY) - first.get_seconds(keys[0], remedy=REMEDY)
    if interval == 0:
        raise _build_sidecar_error(last, keys[1], "a value different from the first echo time")
    return 1 / interval


def _has_same_contrast(pair: tuple[ImageFile, ImageFile]) -> bool:
    """Return False for a BOLD run and a spin echo, whose difference would bias the field."""
    if not (any(map(_is_bold, pair)) and all("EchoTime" in source.metadata for source in pair)):
        return True
    first, second = (source.get_seconds("EchoTime", remedy=REMEDY) for source in pair)
    return math.isclose(first, second, rel_tol=ECHO_TIME_TOLERANCE)


def _is_bold(source: ImageFile) -> bool:
    return get_suffix(source.path.name) == "bold"


def _read_turns(source: ImageFile) -> Volume:
    """Read a phase image in whole turns. Its `Units` are not trusted: converters mislabel them."""
    volume = read_volume(source.path)
    is_radians = np.ptp(volume.data) < MAX_RADIANS
    period = math.tau if is_radians else estimate_wrapping_period(volume.data)
    if period is None and "siemens" in str(source.metadata.get("Manufacturer")).lower():
        period = SIEMENS_LEVELS * (2 if volume.data.min() < 0 else 1)
    if period is None:
        raise UnusableDataError(
            f"{source.path} is not in radians and never wraps, so its scale is unknown. Convert "
            f"it to radians, {REMEDY}"
        )
    return volume.with_data(volume.data / period)


def _get_choice(source: ImageFile, key: str, choices: tuple[str, ...]) -> Any:
    if source.metadata.get(key) not in choices:
        raise _build_sidecar_error(source, key, f"one of {', '.join(choices)}")
    return source.metadata[key]


def _build_sidecar_error(source: ImageFile, key: str, expected: str) -> InvalidDatasetError:
    cause = f"has {key} {source.metadata[key]!r}" if key in source.metadata else f"has no {key}"
    return InvalidDatasetError(
        f"The sidecar of {source.path} {cause}; distortion correction needs {expected}. Correct "
        f"the sidecar, {REMEDY}"
    )
