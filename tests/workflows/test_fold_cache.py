from bids_app.cli import main
from bids_app.models.references import TangentRidge
from bids_app.workflows.group import cross_validation
from tests.io.cohorts import write_cohort


def test_cross_validate_new_algorithm_version_refits_only_that_model(tmp_path, monkeypatch):
    write_cohort(tmp_path / "input", participant_count=12, with_signals=False, with_sc=False)
    fitted, fit_folds = [], cross_validation.fit_folds

    def record_fit(model, *arguments):
        fitted.append(type(model).__name__)
        fit_folds(model, *arguments)

    def list_fitted_models(label):
        fitted.clear()
        arguments = [str(tmp_path / "input"), str(tmp_path / "output"), "group", "--nprocs", "1"]
        options = "--target group --models tangent-ridge --folds 2 --repeats 1 --permutations 0"
        assert main([*arguments, *options.split(), "--analysis-label", label]) == 0
        return set(fitted)

    monkeypatch.setattr(cross_validation, "fit_folds", record_fit)
    assert list_fitted_models("first") == {"Constant", "TangentRidge"}
    monkeypatch.setattr("bids_app.__version__", "99.0")
    assert list_fitted_models("release") == set()
    monkeypatch.setattr(TangentRidge, "algorithm_version", TangentRidge.algorithm_version + 1)
    assert list_fitted_models("algorithm") == {"TangentRidge"}
