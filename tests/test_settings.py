import doctest
import pickle
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

from bids_app import settings as settings_module
from bids_app.errors import ConnectomapError
from bids_app.options import parse_settings
from bids_app.settings import GroupSettings, ParticipantSettings

PATHS = {"bids_dir": "in", "output_dir": "out"}


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"participant_label": "sub-01"}, "--participant-label 01"),
        ({"participant_label": np.array(["01", "02"])}, "--participant-label 01 02"),
        ({"derivatives": Path("a"), "work_dir": "work"}, "-d a -w work"),
        ({"atlas": [Path("atlas.nii"), "DK82"]}, "--atlas atlas.nii DK82"),
        ({"bandpass": [0, 1], "smoothing": 4}, "--bandpass 0 1 --smoothing 4"),
        ({"nprocs": np.int64(2), "verbose": np.True_}, "--nprocs 2 -v"),
        ({"ignore": "dwi"}, "--ignore dwi"),
    ],
)
def test_settings_python_values_equal_command_line(options, arguments):
    expected = parse_settings(["in", "out", "participant", *arguments.split()])
    assert repr(ParticipantSettings(**PATHS, **options)) == repr(expected)


@pytest.mark.parametrize(
    ("cls", "name", "value", "error_class"),
    [
        (ParticipantSettings, "bids_dir", None, TypeError),
        (ParticipantSettings, "smoothing", "6", TypeError),
        (ParticipantSettings, "trim", True, TypeError),
        (ParticipantSettings, "anat_only", "no", TypeError),
        (ParticipantSettings, "participant_label", 1, TypeError),
        (ParticipantSettings, "registration", "rigid", ValueError),
        (ParticipantSettings, "ignore", "t2w", ValueError),
        (ParticipantSettings, "preset", "paper", ValueError),
        (ParticipantSettings, "bandpass", [0.01], ValueError),
        (ParticipantSettings, "bandpass", (0.1, 0.01), ValueError),
        (GroupSettings, "folds", 2.5, TypeError),
        (GroupSettings, "folds", 1, ValueError),
        (GroupSettings, "contrast", "patient", ValueError),
    ],
)
def test_settings_invalid_argument_names_parameter_and_value(cls, name, value, error_class):
    with pytest.raises(error_class, match=name) as raised:
        cls(**PATHS | {name: value})
    error = pickle.loads(pickle.dumps(raised.value))
    assert repr(value) in str(error)
    assert isinstance(error, ConnectomapError)
    assert error.exit_code == 2


@pytest.mark.parametrize("cls", [ParticipantSettings, GroupSettings])
def test_settings_docstring_lists_every_parameter(cls):
    documented = [line.split(" : ")[0] for line in cls.__doc__.splitlines() if " : " in line]
    assert documented == [field.name for field in fields(cls)]


def test_settings_preset_sets_defaults_and_arguments_override_it():
    settings = ParticipantSettings(**PATHS, preset="dsbgm", fd_threshold=0.5)
    assert (settings.smoothing, settings.fd_threshold) == (8, 0.5)
    assert settings == ParticipantSettings.from_preset(**PATHS, preset="dsbgm", fd_threshold=0.5)
    assert GroupSettings(**PATHS, preset="paper").adjust == "none"
    assert GroupSettings(**PATHS, preset="paper", adjust="auto").adjust == "auto"


def test_settings_docstring_examples_pass():
    results = doctest.testmod(settings_module)
    assert results.attempted > 0
    assert results.failed == 0
