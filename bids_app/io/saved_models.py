"""The fold models of a saved analysis, for `--apply` and for prediction from Python."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.evaluation.cohort import compute_fc_hash, select_scan_regions
from bids_app.evaluation.covariates import attach_covariates, encode_new_covariates
from bids_app.evaluation.duplicates import (
    SignatureIndex,
    are_same_participants,
    build_signature_index,
    match_scans,
)
from bids_app.evaluation.fold_ensemble import FoldEnsemble
from bids_app.evaluation.nuisance import join_nuisance_terms
from bids_app.evaluation.sessions import count_missing_regions
from bids_app.io.analyses import AnalysisDirectory
from bids_app.io.model_io import read_model
from bids_app.io.names import get_participant_id
from bids_app.io.phenotypes import normalize_value
from bids_app.io.training_manifest import TrainingManifest
from bids_app.models.registry import MODELS
from bids_app.models.scans import Scan
from bids_app.models.validation import ScanData, check_choice, check_device, check_scans

SIGNATURES = "models/signatures"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    """One model of a saved analysis, as `load_model` returns it.

    Predictions are the mean over folds. A training scan, or another scan of its participant, is
    predicted only by the fold that held the participant out. Unlike `--apply`, the methods exclude
    no scan for its quality.

    Attributes
    ----------
    target : str or None
        The predicted phenotype.
    classes : tuple of str
        The target's classes, in the order of `predict_proba`. Empty for a numeric target.
    region_names : list of str
        The regions of the input matrices: the full atlas.
    region_mask : ndarray of shape (n_regions,)
        The regions that the model uses.
    """

    target: str | None
    classes: tuple[str, ...]
    region_names: list[str] = field(repr=False)
    region_mask: np.ndarray = field(repr=False)
    analysis: AnalysisDirectory
    training: TrainingManifest = field(repr=False)
    ensembles: dict[str, FoldEnsemble] = field(repr=False)

    def predict(self, X: ScanData, covariates: pd.DataFrame | None = None) -> np.ndarray:
        """Predict the target.

        Parameters
        ----------
        X : sequence of Scan, or ndarray of shape (n_scans, n_regions, n_regions)
            Scans, or their FC as Pearson's r, on the full atlas. NaN marks a missing region.
        covariates : DataFrame, optional
            One row for each scan, in the order of `X`. It requires a column for each of the
            analysis's `--covariates`. The confounds `site`, `mean_fd` (mm), `minutes` and
            `without_t1w` (0 or 1) are adjusted for if they are present.

        Returns
        -------
        y_pred : ndarray of shape (n_scans,)
            Class labels or values.
        """
        prediction = self._predict_target(X, covariates)["prediction"]
        return np.array(self.classes)[prediction] if self.classes else prediction

    def predict_proba(self, X: ScanData, covariates: pd.DataFrame | None = None) -> np.ndarray:
        """Predict class probabilities.

        Parameters
        ----------
        X, covariates
            As in `predict`.

        Returns
        -------
        probabilities : ndarray of shape (n_scans, n_classes)
            Columns are in the order of `classes`.
        """
        if not self.classes:
            raise ValueError(f"predict_proba requires a categorical target; got {self.target!r}.")
        return self._predict_target(X, covariates)["probability"]

    def predict_sc(self, X: ScanData, covariates: pd.DataFrame | None = None) -> np.ndarray:
        """Predict structural connectivity.

        Parameters
        ----------
        X, covariates
            As in `predict`.

        Returns
        -------
        sc : ndarray of shape (n_scans, n_used_regions, n_used_regions)
            Between the regions of `region_mask`, in the units of the training SC.
        """
        ensemble, scans, held_out_folds = self._prepare_task("reconstruction", X, covariates)
        return ensemble.predict_sc(scans, held_out_folds)

    def _predict_target(
        self, X: ScanData, covariates: pd.DataFrame | None
    ) -> dict[str, np.ndarray]:
        task = "classification" if self.classes else "regression"
        ensemble, scans, held_out_folds = self._prepare_task(task, X, covariates)
        return ensemble.predict_target(scans, held_out_folds)

    def _prepare_task(
        self, task: str, X: ScanData, covariates: pd.DataFrame | None
    ) -> tuple[FoldEnsemble, list[Scan], np.ndarray]:
        if task not in self.ensembles:
            raise ValueError(
                f"This model of {self.analysis.path} was trained for {', '.join(self.ensembles)}, "
                f"not for {task}."
            )
        scans = check_scans(X, len(self.region_mask))
        scans = [select_scan_regions(scan, self.region_mask) for scan in scans]
        if self.training.design_columns:
            terms = self._build_nuisance_table(scans, covariates)
            scans = attach_training_covariates(scans, terms, self.training)
        fc_hashes = match_training_scans(scans, self.analysis)["fc_hash"]
        participant_ids = [scan.person or index for index, scan in enumerate(scans)]
        individuals, _ = pd.factorize(np.array(participant_ids, object))
        folds = get_held_out_folds(fc_hashes, individuals, self.training, task)
        return self.ensembles[task], scans, folds

    def _build_nuisance_table(
        self, scans: list[Scan], covariates: pd.DataFrame | None
    ) -> pd.DataFrame:
        table = pd.DataFrame(index=range(len(scans))) if covariates is None else covariates
        if not isinstance(table, pd.DataFrame):
            raise TypeError(f"covariates must be a DataFrame; got {type(table).__name__}.")
        if len(table) != len(scans):
            raise ValueError(f"covariates has {len(table)} rows, but X has {len(scans)} scans.")
        types, confounds = self.training.covariate_types, list(self.training.confounds)
        if missing := [name for name in types if name not in table or table[name].isna().any()]:
            raise ValueError(f"covariates must have a value of {', '.join(missing)} for each scan.")
        table = table.reset_index(drop=True)
        table["missing_regions"] = [count_missing_regions(scan.fc) for scan in scans]
        if "site" not in table and self.training.site_column in table:
            table["site"] = table[self.training.site_column]
        if unknown := [name for name in confounds if name not in table]:
            log.warning("covariates has no %s, so it is not adjusted for.", ", ".join(unknown))

        def parse_column(name: str, is_categorical: bool) -> pd.Series:
            values = table.get(name, pd.Series(np.nan, table.index))
            if not is_categorical:
                return values.astype(float)
            # pandas reads integer codes as floats if one is missing.
            values = values.convert_dtypes().astype(object)
            return values.map(str).where(values.notna()).astype(object)

        covariate_columns = {name: parse_column(name, types[name] == "classes") for name in types}
        confound_columns = {name: parse_column(name, name == "site") for name in confounds}
        return join_nuisance_terms(
            pd.DataFrame(covariate_columns), pd.DataFrame(confound_columns, table.index)
        )


def load_model(
    analysis_dir: str | Path, model: str | None = None, *, device: str = "cpu"
) -> SavedModel:
    """Load a model that the group level trained.

    Parameters
    ----------
    analysis_dir : str or Path
        An analysis directory, `OUTPUT_DIR/group/<label>`.
    model : str, optional
        A model of the analysis, such as "dsbgm" or "tangent-ridge". By default the first model of
        each task. BEBOP reads time series instead of FC, and is applied with `--apply`.
    device : str, default="cpu"
        "cpu", "cuda" or "auto".

    Returns
    -------
    model : SavedModel
        Its methods `predict`, `predict_proba` and `predict_sc` take `(X, covariates=None)`: FC
        matrices on the full atlas or a list of `Scan`, and a DataFrame with a row for each scan.

    Examples
    --------
    >>> import pandas as pd
    >>> from bids_app import load_model, load_results
    >>> fc = load_results("models").connectomes["Toy"].fc
    >>> participants = pd.read_table("xcp_d/participants.tsv")
    >>> model = load_model("models/group/diagnosis", "tangent-ridge")
    >>> model.predict_proba(fc, covariates=participants).shape
    (20, 2)
    """
    check_device(device)
    analysis = AnalysisDirectory(Path(analysis_dir))
    summary, training = analysis.read_summary(), analysis.read_training()
    task_models = {
        task: [name for name in saved.models + saved.references[::-1] if not MODELS[name].uses_maps]
        for task, saved in training.tasks.items()
    }
    if not task_models:
        raise ValueError(f"analysis_dir {analysis.path} has no model of a target or of SC.")
    if model is not None:
        check_choice(model, "model", sorted(set().union(*task_models.values())))
    ensembles = {
        task: read_fold_ensemble(analysis, model or names[0], task, device)
        for task, names in task_models.items()
        if model is None or model in names
    }
    regions = read_region_coverage(analysis)
    return SavedModel(
        summary["target"],
        tuple(summary["classes"]),
        list(regions["name"]),
        regions["included"].to_numpy(),
        analysis,
        training,
        ensembles,
    )


def read_fold_ensemble(
    analysis: AnalysisDirectory, name: str, task: str, device: str
) -> FoldEnsemble:
    """Read all folds of a saved model.

    Parameters
    ----------
    analysis : AnalysisDirectory
        The saved analysis.
    name : str
        The model, such as `dsbgm`.
    task : {"classification", "regression", "reconstruction"}
    device : str
        The value of `--device`.

    Returns
    -------
    FoldEnsemble
    """
    folds = range(analysis.read_training().tasks[task].n_folds)
    return FoldEnsemble([read_model(analysis.get_model_path(name, task, i), device) for i in folds])


def read_region_coverage(analysis: AnalysisDirectory) -> pd.DataFrame:
    """Read the full atlas's regions, with the boolean columns `shared` and `included`."""
    regions = analysis.require_table("regions")
    if (coverage := analysis.read_table("region_coverage")) is None:  # 0.2.1 dropped no region
        mean_fc = analysis.read_arrays("matrices").get("mean_fc")
        shared_mask = True if mean_fc is None else np.isfinite(mean_fc.diagonal())
        coverage = regions.assign(shared=shared_mask)
    return coverage.assign(included=coverage["name"].isin(regions["name"]))


def attach_training_covariates(
    scans: list[Scan], nuisance_table: pd.DataFrame, training: TrainingManifest
) -> list[Scan]:
    """Return `scans` with the rows of `nuisance_table` as covariates, encoded as in training."""
    design = encode_new_covariates(nuisance_table, training.design_columns, normalize_value)
    return attach_covariates(scans, design)


def write_signatures(
    scans: Sequence[Scan], names: Sequence[str], analysis: AnalysisDirectory
) -> None:
    """Save what `match_training_scans` needs to recognize `scans`, which have these BIDS names."""
    index = build_signature_index([scan.fc for scan in scans])
    labels = {"fingerprints": [compute_fc_hash(scan) for scan in scans], "names": list(names)}
    analysis.write_arrays(SIGNATURES, asdict(index) | labels)


def match_training_scans(scans: Sequence[Scan], analysis: AnalysisDirectory) -> pd.DataFrame:
    """Recognize copies of training scans, and new scans of training participants.

    Analyses up to 0.2.1 saved no signatures, so only exact copies are recognized, by their hash.

    Parameters
    ----------
    scans : sequence of Scan
        New scans, on the regions that the analysis included.
    analysis : AnalysisDirectory
        The saved analysis.

    Returns
    -------
    matches : DataFrame
        One row for each scan. `fc_hash` is the hash of the matching training scan, or else of the
        scan itself. `duplicate_of` and `found_in` are as in `duplicates.tsv`; NaN without a match.
    """
    matches = pd.DataFrame({"fc_hash": [compute_fc_hash(scan) for scan in scans]})
    matches[["duplicate_of", "found_in"]] = None
    if not (arrays := analysis.read_arrays(SIGNATURES)):
        return matches
    training_hashes, training_names = arrays.pop("fingerprints"), arrays.pop("names")
    rows, duplicate_mask = match_scans(SignatureIndex(**arrays), [scan.fc for scan in scans])

    ids = pd.Series([scan.person for scan in scans], dtype=object).mask(duplicate_mask)
    training_ids = pd.Series(training_names).map(get_participant_id)
    returning_mask = np.zeros(len(ids), bool)
    if are_same_participants(ids, training_ids[rows].set_axis(ids.index), training_ids):
        returning_mask = ids.isin(training_ids).to_numpy()
        row_by_id = {participant_id: row for row, participant_id in training_ids.items()}
        rows[returning_mask] = ids[returning_mask].map(row_by_id)

    sources = np.where(duplicate_mask, "training scans", "training participants")
    values = np.column_stack([training_hashes[rows], training_names[rows], sources])
    matched_mask = duplicate_mask | returning_mask
    matches.loc[matched_mask] = values[matched_mask].astype(object)
    return matches


def get_held_out_folds(
    fc_hashes: pd.Series, individual_indices: np.ndarray, training: TrainingManifest, task: str
) -> np.ndarray:
    """Return the fold of `task` that held out each scan's participant; NaN for a new one.

    Parameters
    ----------
    fc_hashes : Series of shape (n_scans,)
        The column `fc_hash` of `match_training_scans`.
    individual_indices : ndarray of shape (n_scans,)
        Equal for the scans of one participant.
    training : TrainingManifest
    task : str
        A key of `training.tasks`.

    Returns
    -------
    ndarray of float, shape (n_scans,)
    """
    folds = fc_hashes.map(training.tasks[task].held_out_folds).astype(float)
    return folds.groupby(individual_indices).transform("first").to_numpy()
