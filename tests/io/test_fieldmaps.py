import numpy as np
import pytest

from bids_app.errors import InvalidDatasetError, UnusableDataError
from bids_app.imaging.volume import Volume
from bids_app.io.fieldmaps import read_field, read_phase_encoding, read_unweighted
from bids_app.io.images import write_volume
from bids_app.io.scans import FieldMap, ImageFile

LAS = np.diag([-2.0, 3.0, 4.0, 1.0])
ECHOES = {"EchoTime1": 0.005, "EchoTime2": 0.0075}
PERIOD_HZ = 400
HZ = np.random.default_rng(0).uniform(-200, 200, (20, 21, 22))


@pytest.fixture
def write_image(tmp_path):
    def write_image(name, data, **metadata):
        write_volume(tmp_path / f"{name}.nii", Volume(np.float32(data), LAS))
        return ImageFile(tmp_path / f"{name}.nii", metadata)

    return write_image


def compute_circular_variance(field):
    """Return the circular variance of `field - HZ`, which ignores wraps and a constant offset."""
    return 1 - abs(np.exp(2j * np.pi * (field.data - HZ) / PERIOD_HZ).mean())


@pytest.mark.parametrize(
    ("direction", "mm"),
    [("i", (-2, 0, 0)), ("i-", (2, 0, 0)), ("j-", (0, -3, 0)), ("k", (0, 0, 4))],
)
def test_read_phase_encoding_direction_follows_voxel_axes(write_image, direction, mm):
    source = write_image("bold", HZ, PhaseEncodingDirection=direction, TotalReadoutTime=0.05)
    assert read_phase_encoding(source).mm_per_hz == pytest.approx(0.05 * np.array(mm))


@pytest.mark.parametrize(("matrix", "echo_count"), [({}, 20), ({"ReconMatrixPE": 64}, 63)])
def test_read_phase_encoding_echo_spacing_gives_readout_time(write_image, matrix, echo_count):
    source = write_image(
        "bold", HZ, PhaseEncodingDirection="j", EffectiveEchoSpacing=5e-4, **matrix
    )
    assert read_phase_encoding(source).readout_seconds == pytest.approx(echo_count * 5e-4)


@pytest.mark.parametrize(
    ("metadata", "key"),
    [
        ({"TotalReadoutTime": 0.05}, "PhaseEncodingDirection"),
        ({"PhaseEncodingDirection": "AP", "TotalReadoutTime": 0.05}, "PhaseEncodingDirection"),
        ({"PhaseEncodingDirection": "j"}, "TotalReadoutTime"),
        ({"PhaseEncodingDirection": "j", "TotalReadoutTime": 50}, "TotalReadoutTime"),
        ({"PhaseEncodingDirection": "j", "TotalReadoutTime": "0.05"}, "TotalReadoutTime"),
        ({"PhaseEncodingDirection": "j", "EffectiveEchoSpacing": 0.5}, "EffectiveEchoSpacing"),
    ],
)
def test_read_phase_encoding_invalid_metadata_raises_with_remedy(write_image, metadata, key):
    with pytest.raises(InvalidDatasetError, match=rf"bold\.nii.*{key}.*--ignore fieldmaps"):
        read_phase_encoding(write_image("bold", HZ, **metadata))


@pytest.mark.parametrize(("units", "per_hz"), [("Hz", 1), ("rad/s", 2 * np.pi), ("T", 2.3487e-8)])
def test_read_field_direct_map_is_converted_to_hz(write_image, units, per_hz):
    field, _ = read_field(
        FieldMap("fieldmap", (write_image("fieldmap", HZ * per_hz, Units=units),))
    )
    np.testing.assert_allclose(field.data, HZ, rtol=1e-3)


@pytest.mark.parametrize(("low", "high"), [(-np.pi, np.pi), (-4096, 4096), (0, 4096), (0, 6283)])
def test_read_field_any_phase_range_is_rescaled(write_image, low, high):
    stored = np.interp(HZ, (-200, 200), (low, high))
    field, period = read_field(FieldMap("phasediff", (write_image("phase", stored, **ECHOES),)))
    assert period == pytest.approx(PERIOD_HZ)
    assert compute_circular_variance(field) < 1e-4


def test_read_field_two_phases_cancel_coil_phase(write_image):
    coil = np.random.default_rng(1).uniform(0, 7, HZ.shape)
    phases = [
        write_image(key, np.angle(np.exp(1j * (coil + 2 * np.pi * HZ * seconds))), EchoTime=seconds)
        for key, seconds in ECHOES.items()
    ]
    assert compute_circular_variance(read_field(FieldMap("phases", tuple(phases)))[0]) < 1e-4


def test_read_field_phase_without_wraps_requires_known_manufacturer(write_image):
    ramp = np.broadcast_to(np.linspace(-900, 1500, 22), HZ.shape)
    siemens_phase = write_image("phase", ramp, Manufacturer="SIEMENS", **ECHOES)
    assert read_field(FieldMap("phasediff", (siemens_phase,)))[0].data.max() == pytest.approx(
        73.24, 1e-3
    )
    with pytest.raises(UnusableDataError, match="radians"):
        read_field(FieldMap("phasediff", (write_image("phase", ramp, **ECHOES),)))


@pytest.mark.parametrize(
    ("kind", "metadata", "key"),
    [
        ("fieldmap", {}, "Units"),
        ("phasediff", {"EchoTime2": 0.007}, "EchoTime1"),
        ("phasediff", {"EchoTime1": 4.92, "EchoTime2": 7.38}, "EchoTime2"),
        ("phasediff", {"EchoTime1": 0.005, "EchoTime2": 0.005}, "EchoTime2"),
    ],
)
def test_read_field_invalid_scale_metadata_raises_with_key(write_image, kind, metadata, key):
    with pytest.raises(InvalidDatasetError, match=rf"{key}.*--ignore fieldmaps"):
        read_field(FieldMap(kind, (write_image("map", HZ, **metadata),)))


@pytest.mark.parametrize(
    ("name", "intensities"),
    [("sub-01_dwi", [30, 35, 100, 30, 40, 100, 30]), ("sub-01_bold", [160, 120, *[100] * 10])],
)
def test_read_unweighted_excludes_weighted_and_non_steady_volumes(write_image, name, intensities):
    source = write_image(name, np.ones((4, 4, 4, 1)) * intensities)
    assert (read_unweighted(source).data == 100).all()
