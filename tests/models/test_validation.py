import doctest
from importlib import import_module

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_checks

from bids_app.models.baselines.mksvm import MultiKernelSVM
from bids_app.models.baselines.neural import NeuralBaseline
from bids_app.models.baselines.tbne import TensorEmbedding
from bids_app.models.bebop.estimator import BEBOP
from bids_app.models.dsbgm.estimator import DSBGM
from bids_app.models.references import TangentRidge
from tests.models.cohorts import make_classification

SCANS, LABELS = make_classification(6)
FC = np.stack([scan.fc for scan in SCANS])
ESTIMATORS = [DSBGM, BEBOP, TangentRidge, MultiKernelSVM, NeuralBaseline, TensorEmbedding]
# The other checks of scikit-learn fit on two-dimensional data, which these estimators reject.
SKLEARN_CHECKS = [
    estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
    estimator_checks.check_estimator_cloneable,
    estimator_checks.check_estimator_repr,
    estimator_checks.check_estimators_unfitted,
    estimator_checks.check_get_params_invariance,
    estimator_checks.check_mixin_order,
    estimator_checks.check_no_attributes_set_in_init,
    estimator_checks.check_parameters_default_constructible,
    estimator_checks.check_set_params,
    estimator_checks.check_valid_tag_types,
]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimator_applicable_sklearn_checks_pass(estimator):
    for check in SKLEARN_CHECKS:
        check(estimator.__name__, estimator())


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_estimator_docstring_example_runs(estimator):
    results = doctest.testmod(import_module(estimator.__module__))
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_fit_keyword_x_and_no_random_state_keeps_parameters(estimator):
    model = estimator(random_state=None)
    parameters = model.get_params()
    assert model.fit(X=SCANS, y=LABELS) is model
    assert model.get_params() == parameters


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (DSBGM("clasification"), ValueError, "task .* 'clasification'"),
        (DSBGM(preset="Paper"), ValueError, "preset .* 'Paper'"),
        (DSBGM(without="bue"), TypeError, "without .* 'bue'"),
        (DSBGM(without=("graph", "linear")), ValueError, "without=.*'graph'"),
        (DSBGM(loss_weights=(1, -1)), ValueError, "loss_weights .*-1"),
        (DSBGM(tune=-1), ValueError, "tune == -1"),
        (TangentRidge(random_state="0"), TypeError, "random_state .* '0'"),
        (TangentRidge(device="gpu"), ValueError, "device .* 'gpu'"),
        (MultiKernelSVM("regression"), ValueError, "task .* 'regression'"),
        (TensorEmbedding(polarity="negative"), ValueError, "polarity .* 'negative'"),
        (NeuralBaseline(architecture="gcn"), ValueError, "architecture .* 'gcn'"),
        (NeuralBaseline("reconstruction"), ValueError, "architecture .* 'brainnetcnn'"),
        (BEBOP("papr"), ValueError, "preset .* 'papr'"),
        (BEBOP(epochs=0), ValueError, "epochs == 0"),
    ],
)
def test_fit_invalid_parameter_names_it_and_its_value(model, error, message):
    with pytest.raises(error, match=message):
        model.fit(SCANS, LABELS)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.arctanh(0.999 * FC), "Fisher's z"),
        (np.where(np.eye(12), np.inf, FC), "Fisher's z"),
        (np.arctanh(0.9 * np.sign(FC) * (1 - np.eye(12))), "Fisher's z"),
        (FC.reshape(6, -1), r"X\[0\] has shape \(144,\)"),
        ([], "0 scans"),
    ],
)
def test_fit_and_predict_invalid_x_raise(X, message):
    with pytest.raises(ValueError, match=message):
        TangentRidge().fit(X, LABELS)
    with pytest.raises(ValueError, match=message):
        TangentRidge().fit(FC, LABELS).predict(X)


@pytest.mark.parametrize(
    ("task", "y", "message"),
    [
        ("classification", np.linspace(0, 1, 6), "continuous"),
        ("classification", ["a", "b", None, "a", "b", None], "2 NaN values"),
        ("regression", LABELS, "finite numbers"),
    ],
)
def test_fit_target_unsuited_to_task_raises(task, y, message):
    with pytest.raises(ValueError, match=message):
        TangentRidge(task).fit(FC, y)


def test_map_runs_unfitted_raises():
    with pytest.raises(NotFittedError):
        next(BEBOP().map_runs(SCANS[0].runs))
