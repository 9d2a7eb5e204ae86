from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone

from bids_app.errors import UsageError
from bids_app.models.ensemble_training import TRAINING_CONFIGS
from bids_app.models.registry import REFERENCES, build_model, select_models
from bids_app.models.training import Schedule
from tests.models.cohorts import make_classification, make_regression, predict_task


def test_select_models_all_with_paper_preset_lists_paper_models_and_bebop():
    names = select_models(["all", "dsbgm"], "classification", "paper")
    assert names[:5] == [
        "dsbgm",
        "dsbgm-no-bue",
        "dsbgm-no-pne",
        "dsbgm-no-reconstruction",
        "bebop",
    ]
    assert len(names) == 5 + 7 * 2


def test_select_models_unsupported_task_omits_model():
    assert select_models(["mksvm", "TBNE-positive", "constant"], "regression") == ["tbne-positive"]
    assert select_models(["baselines"], "reconstruction") == ["vgae-absolute", "vgae-positive"]
    assert "dsbgm-no-reconstruction" not in select_models(["all"], "regression", has_sc=False)


def test_select_models_unknown_name_lists_choices():
    with pytest.raises(UsageError, match=r"dsgbm.*brainnetcnn"):
        select_models(["dsgbm"], "regression")


def test_build_model_sex_target_uses_paper_loss_weights():
    assert build_model("dsbgm", "classification", target="Sex").loss_weights == (0.1, 1)


@pytest.mark.parametrize("task", REFERENCES)
def test_build_model_four_participants_predicts_finite_values(monkeypatch, task):
    config = replace(TRAINING_CONFIGS["default"], schedule=Schedule(1, 1e-3, 1))
    monkeypatch.setitem(TRAINING_CONFIGS, "default", config)
    scans, y = make_classification(4) if task == "classification" else make_regression(4)
    for name in [*select_models(["ablations", "baselines"], task), *REFERENCES[task]]:
        model = clone(build_model(name, task)).fit(scans, y)
        assert np.isfinite(predict_task(model, scans)).all(), name
