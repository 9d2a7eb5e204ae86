import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from bids_app import __version__
from bids_app.errors import UsageError
from bids_app.options import parse_settings
from bids_app.settings import ParticipantSettings


def parse_options(options="", level="participant"):
    return parse_settings(["in", "out", level, *options.split()])


@pytest.mark.parametrize(
    ("options", "name", "expected"),
    [
        ("--participant_label sub-01 02 --participant-label 01", "participant_label", ("01", "02")),
        ("--session-label ses-a", "session_label", ("a",)),
        ("--task_id task-rest", "task_id", ("rest",)),
        ("--n_cpus 3", "nprocs", 3),
        ("--nthreads 3", "nprocs", 3),
        ("--mem 1.5G", "mem", 1536),
        ("--mem-mb 900", "mem", 900),
        ("--mem_gb 8", "mem", 8192),
        ("--skip_bids_validator", "skip_bids_validation", True),
        ("-w work", "work_dir", Path("work").absolute()),
        ("-d a b", "derivatives", (Path("a").absolute(), Path("b").absolute())),
        ("--bandpass 0.01 0", "bandpass", (0.01, 0)),
    ],
)
def test_parse_settings_each_spelling_sets_option(options, name, expected):
    assert getattr(parse_options(options), name) == expected


@pytest.mark.parametrize(
    ("options", "level", "cause"),
    [
        ("--target age", "participant", "not an option of the participant level"),
        ("--preset paper", "participant", "default, dsbgm, bebop"),
        ("--preset dsbgm", "group", "default, paper"),
        ("--bandpass 0.1 0.01", "participant", "LOW then HIGH"),
        ("--trim 20", "participant", "from 0 to 0.9"),
        ("--trim nan", "participant", "from 0 to 0.9"),
        ("--folds 1", "group", "at least 2"),
        ("--nprocs 0", "group", "at least 1"),
        ("--mem lots", "group", "--mem"),
        ("--tar age", "group", "unrecognized"),
    ],
)
def test_parse_settings_invalid_usage_names_cause(options, level, cause):
    with pytest.raises(UsageError, match=cause):
        parse_options(options, level)


def test_parse_settings_command_line_overrides_config_and_preset(tmp_path):
    config = tmp_path / "options.toml"
    config.write_text('preset = "dsbgm"\nsmoothing = 4\nfd_threshold = 1\natlas = ["A", "B"]\n')
    settings = parse_options(f"--config {config} --fd-threshold 2")
    assert (settings.signal, settings.smoothing, settings.fd_threshold) == ("mean", 4, 2)
    assert settings.atlas == ("A", "B")


def test_parse_settings_misspelled_config_key_raises(tmp_path):
    (config := tmp_path / "options.toml").write_text("smothing = 4\n")
    with pytest.raises(UsageError, match="smothing"):
        parse_options(f"--config {config}")


def test_get_stage_options_ignored_modality_leaves_other_unchanged():
    assert parse_options("--ignore dwi").get_stage_options(
        "func"
    ) == parse_options().get_stage_options("func")
    assert parse_options("--ignore slicetiming").get_stage_options(
        "dwi"
    ) == parse_options().get_stage_options("dwi")
    assert parse_options("--ignore slicetiming").get_stage_options(
        "func"
    ) != parse_options().get_stage_options("func")


def test_get_stage_options_every_result_option_is_hashed():
    participant_options = {field.name for field in fields(ParticipantSettings)} - vars(
        parse_options(level="group")
    ).keys()
    hashed = {
        name
        for stage in ("anat", "func", "dwi")
        for name in parse_options().get_stage_options(stage)
    }
    # These select scans or outputs, which provenance records track separately.
    assert participant_options - hashed == {"anat_only", "atlas_space", "save"}


def test_version_flag_does_not_import_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "bids_app", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"connectomap {__version__}\n"
    assert "numpy" not in result.stderr
