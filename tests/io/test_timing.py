"""Validation of a BOLD run's timing metadata."""

import nibabel as nib
import numpy as np
import pytest

from bids_app.errors import InvalidDatasetError, UnusableDataError
from bids_app.io.scans import BoldRun, ImageFile
from bids_app.io.timing import check_bold, get_slice_times, read_events


@pytest.fixture
def make_run(tmp_path):
    def build_run(*sidecars, volume_counts=(5, 5)):
        echoes = []
        for number, (sidecar, length) in enumerate(zip(sidecars, volume_counts, strict=False)):
            path = tmp_path / f"echo-{number}_bold.nii"
            nib.save(nib.Nifti1Image(np.ones((2, 3, 4, length), np.int16), np.eye(4)), path)
            echoes.append(ImageFile(path, {"RepetitionTime": 2} | sidecar))
        return BoldRun(name="sub-01", echoes=tuple(echoes))

    return build_run


@pytest.mark.parametrize(
    ("sidecar", "cause"),
    [
        ({"RepetitionTime": 2000}, "2000, which must be milliseconds"),
        ({"RepetitionTime": None}, "is missing"),
        ({"RepetitionTime": 0}, "is 0"),
        ({"RepetitionTime": "2 s"}, "is '2 s'"),
        ({"SliceTiming": [0, 500, 1000, 1500]}, "between 0 and the TR"),
        ({"SliceTiming": [0, 1, 0]}, "3 values for 4 slices"),
        ({"SliceTiming": [0, 1, 0, 1], "SliceEncodingDirection": "z"}, "is 'z'"),
    ],
)
def test_check_bold_invalid_timing_raises_with_file_and_cause(make_run, sidecar, cause):
    with pytest.raises(InvalidDatasetError, match=f"echo-0_bold.nii.*{cause}"):
        check_bold(make_run(sidecar))


def test_check_bold_ignored_slice_timing_is_not_validated(make_run):
    run = make_run({"SliceTiming": [0, 1]})
    with pytest.raises(InvalidDatasetError, match="--ignore slicetiming"):
        check_bold(run)
    check_bold(run, ["slicetiming"])


@pytest.mark.parametrize(
    ("sidecar", "axis", "seconds"),
    [
        ({"SliceTiming": [0, 1, 0, 1]}, 2, [0, 1, 0, 1]),  # multiband
        ({"SliceTiming": [0, 1, 0.5, 1.5], "SliceEncodingDirection": "k-"}, 2, [1.5, 0.5, 1, 0]),
        ({"SliceTiming": [0, 1.2, 0.6], "SliceEncodingDirection": "j"}, 1, [0, 1.2, 0.6]),
    ],
)
def test_get_slice_times_follows_voxel_order(make_run, sidecar, axis, seconds):
    actual_axis, slice_times = get_slice_times(make_run(sidecar))
    assert (actual_axis, slice_times.tolist()) == (axis, seconds)


@pytest.mark.parametrize(
    ("times", "cause"),
    [((12, 30), "milliseconds"), ((0.03, 0.03), "distinct"), ((0.01, None), "missing")],
)
def test_check_bold_invalid_echo_times_raises(make_run, times, cause):
    with pytest.raises(InvalidDatasetError, match=cause):
        check_bold(make_run(*({"EchoTime": time} for time in times)))


def test_check_bold_echoes_of_different_lengths_raises(make_run):
    with pytest.raises(UnusableDataError, match="differ in their volumes"):
        check_bold(make_run({"EchoTime": 0.01}, {"EchoTime": 0.03}, volume_counts=(5, 4)))


def test_read_events_missing_values_are_filled_or_dropped(tmp_path):
    path = tmp_path / "events.tsv"
    path.write_text("onset\tduration\ttrial_type\n1\tn/a\tgo\n4\t2\tn/a\nn/a\t1\tgo\n")
    assert read_events(path).to_numpy().tolist() == [[1, 0, "go"], [4, 2, "event"]]
