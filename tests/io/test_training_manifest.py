import json
from dataclasses import replace

import pytest

from bids_app.errors import UnusableDataError
from bids_app.io.analyses import AnalysisDirectory
from bids_app.io.training_manifest import SavedTask, TrainingManifest

TASKS = {"regression": SavedTask(["dsbgm"], ["constant"], 2, {"a1": 0, "b2": 1})}
MANIFEST = TrainingManifest(True, {}, {"age": "numbers"}, ["age"], "auto", ["site"], "site", TASKS)


def write_modified(directory, modify):
    analysis = AnalysisDirectory(directory)
    analysis.write_training(MANIFEST)
    path = directory / "models/training.json"
    stored = json.loads(path.read_text())
    modify(stored)
    path.write_text(json.dumps(stored))
    return analysis


def test_read_training_round_trip_is_equal(tmp_path):
    assert write_modified(tmp_path, lambda stored: None).read_training() == MANIFEST


def test_read_training_without_adjustment_keys_has_no_adjustment(tmp_path):
    keys = ("adjust", "confounds", "site_column")
    analysis = write_modified(tmp_path, lambda stored: [stored.pop(key) for key in keys])
    expected = replace(MANIFEST, adjust=None, confounds=(), site_column=None)
    assert analysis.read_training() == expected


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda stored: stored.pop("confounds"), "missing fields .'confounds'"),
        (lambda stored: stored["tasks"]["regression"].pop("folds"), "missing fields .'folds'"),
        (lambda stored: stored.update(extra=1), "unknown fields .'extra'"),
    ],
)
def test_read_training_invalid_fields_raises(tmp_path, modify, message):
    with pytest.raises(UnusableDataError, match=rf"training\.json.*{message}"):
        write_modified(tmp_path, modify).read_training()
