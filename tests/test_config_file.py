import pytest

from bids_app.errors import UsageError
from bids_app.options import parse_settings


def parse_config(directory, text):
    (path := directory / "options.toml").write_text(text)
    return parse_settings(["in", "out", "participant", "--config", str(path)])


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("bandpass = false", "bandpass", (0, 0)),
        ("bandpass = []", "bandpass", (0, 0)),
        ("fd-threshold = false", "fd_threshold", 0),
        ("confounds = []", "confounds", ("none",)),
        ("confounds = false", "confounds", ("none",)),
        ("dummy_scans = false", "dummy_scans", 0),
        ("trim = false", "trim", 0),
        ('preset = "dsbgm"\nsmoothing = false', "smoothing", 0),
        ("skip_bids_validator = false", "skip_bids_validation", False),
        ("ignore = []", "ignore", ()),
    ],
)
def test_parse_settings_false_or_empty_disables_option(tmp_path, text, name, expected):
    assert getattr(parse_config(tmp_path, text), name) == expected


@pytest.mark.parametrize("text", ["registration = false", "atlas = false", "bandpas = false"])
def test_parse_settings_option_without_off_value_raises(tmp_path, text):
    with pytest.raises(UsageError, match=text.split()[0]):
        parse_config(tmp_path, text)
