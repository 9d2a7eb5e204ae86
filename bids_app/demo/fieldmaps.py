"""Simulation of the four BIDS fieldmap types."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bids_app.demo import dwi
from bids_app.demo.head import Head, build_rigid_matrices, digitize_signal
from bids_app.demo.phantom import build_phantom
from bids_app.demo.scanner import READOUT_SECONDS, Protocol, Slab
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.volume import Volume

ECHO_TIMES = (0.00492, 0.0123)  # in seconds; the phase difference wraps near the sinuses
MAGNITUDE_SCALE, THERMAL_NOISE_STD = 1000, 15
PHASE_LEVELS = 4096  # Siemens stores -pi to pi as -4096 to 4096
PAIR_MOTION_STD = 0.5  # head motion between the two encodings, in mm and degrees
NO_MOTION = np.eye(4)[None]

Image = tuple[str, Volume, dict[str, Any]]  # filename suffix, image and sidecar metadata


def build_encoding_metadata(direction: str) -> dict[str, Any]:
    """Return the sidecar entries that describe an echo-planar readout."""
    return {"PhaseEncodingDirection": direction, "TotalReadoutTime": READOUT_SECONDS}


def simulate_fieldmap(head: Head, protocol: Protocol, rng: np.random.Generator) -> list[Image]:
    """Simulate the images of `protocol.fieldmap`, with a separate slab and head position."""
    slab = Slab.prescribe(head, protocol.voxel_mm, None, rng)
    if protocol.fieldmap == "epi":
        return list(_simulate_pepolar_pair(slab, protocol.phase_encoding, rng))

    grid, field = slab.grid, slab.compute_field_hz(slab.grid).data
    anatomy = sample_volume(build_phantom().t1w, slab.template_points).sqrt()  # low contrast
    magnitude = MAGNITUDE_SCALE * slab.acquire(anatomy[None], NO_MOTION)[0].numpy()
    coil_phase = np.linspace(0, 8, field.shape[1])[:, None]
    echo1, echo2 = (
        magnitude * np.exp(1j * (2 * np.pi * field * echo_time + coil_phase))
        + rng.normal(0, THERMAL_NOISE_STD, (*field.shape, 2)) @ [1, 1j]
        for echo_time in ECHO_TIMES
    )

    def to_magnitude(echo: np.ndarray) -> Volume:
        return grid.with_data(np.abs(echo).astype(np.int16))

    def to_phase(echo: np.ndarray) -> Volume:
        return grid.with_data(np.floor(np.angle(echo) / np.pi * PHASE_LEVELS).astype(np.int16))

    echo1_metadata, echo2_metadata = ({"EchoTime": echo_time} for echo_time in ECHO_TIMES)
    phasediff_metadata = {"EchoTime1": ECHO_TIMES[0], "EchoTime2": ECHO_TIMES[1]}
    masked = grid.with_data((field * (magnitude > MAGNITUDE_SCALE / 4)).astype(np.float32))
    images_by_type: dict[str | None, list[Image]] = {
        "fieldmap": [("fieldmap", masked, {"Units": "Hz"}), ("magnitude", to_magnitude(echo1), {})],
        "phasediff": [
            ("phasediff", to_phase(echo2 * echo1.conj()), phasediff_metadata),
            ("magnitude1", to_magnitude(echo1), echo1_metadata),
        ],
        "phases": [
            ("phase1", to_phase(echo1), echo1_metadata),
            ("phase2", to_phase(echo2), echo2_metadata),
            ("magnitude1", to_magnitude(echo1), echo1_metadata),
            ("magnitude2", to_magnitude(echo2), echo2_metadata),
        ],
    }
    return images_by_type[protocol.fieldmap]


def _simulate_pepolar_pair(slab: Slab, direction: str, rng: np.random.Generator) -> Iterator[Image]:
    opposite = direction[0] if "-" in direction else f"{direction}-"
    axis = "ijk".index(direction[0])
    motion = rng.normal(0, PAIR_MOTION_STD, 6)
    motion[axis] = 0  # this translation is indistinguishable from a frequency offset
    moved = build_rigid_matrices(motion) @ slab.t1w_to_scanner
    for label, encoded_slab in {
        "same": replace(slab, phase_encoding=direction),
        "opposite": replace(slab, phase_encoding=opposite, t1w_to_scanner=moved),
    }.items():
        fine_image = encoded_slab.render_image(dwi.TISSUE_INTENSITIES)
        image = encoded_slab.acquire(fine_image[None], NO_MOTION)[0]
        volume = slab.grid.with_data(digitize_signal(image, THERMAL_NOISE_STD, rng))
        yield f"dir-{label}_epi", volume, build_encoding_metadata(str(encoded_slab.phase_encoding))
