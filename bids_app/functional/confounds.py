"""Confound regressors, under fMRIPrep's names. Time series are (volumes, voxels) arrays."""

import re
from collections.abc import Sequence
from string import digits

import numpy as np
import pandas as pd
from scipy import ndimage
from torch import Tensor

from bids_app.errors import ExcludedError
from bids_app.functional.filtering import BandpassFilter, build_denoising_operator
from bids_app.functional.strategies import COMPONENT_COUNT, CONFOUND_GROUPS, SIGNAL_COLUMNS
from bids_app.functional.time_series import VoxelTimeSeries
from bids_app.imaging.grids import resample_to_voxel_size
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.volume import Volume

DRIFT_HZ = 1 / 128  # CompCor's high-pass cutoff, as in SPM and fMRIPrep
COMBINED_VARIANCE = 0.5  # fraction explained by the components of the combined tissue mask
MIN_TISSUE_FRACTION = 0.7
MAX_GRAY_FRACTION = 0.01  # averaged over many voxels, a small fraction recovers gray matter signal
MIN_TISSUE_VOXELS = 30  # the gray matter limit is relaxed to retain this many, for small ventricles
SCRUB_MAX_DVARS, SCRUB_MIN_VOLUMES = 1.5, 5  # nilearn's standardized DVARS and segment length


def select_tissue_voxels(fraction: np.ndarray, gray_fraction: np.ndarray) -> np.ndarray:
    """Return the mask of voxels with a high tissue `fraction` and a negligible `gray_fraction`."""
    tissue_mask = fraction > MIN_TISSUE_FRACTION
    limit = np.sort(gray_fraction[tissue_mask])[:MIN_TISSUE_VOXELS].max(initial=MAX_GRAY_FRACTION)
    return tissue_mask & (gray_fraction <= limit)


def compute_nuisance_masks(
    tissue: Volume, points: Tensor, voxel_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Select the white matter and CSF voxels from which confounds are computed.

    Parameters
    ----------
    tissue : Volume
        Labels of `Tissue`.
    points : Tensor of shape (voxels, 3)
        World coordinates of the BOLD voxels, in mm.
    voxel_mm : float
        BOLD voxel size, at which partial volumes are computed.

    Returns
    -------
    white_matter_mask, csf_mask : ndarray of bool, shape (voxels,)
    """

    def sample_fraction(label: Tissue) -> np.ndarray:
        mask = tissue.with_data(tissue.data == label)
        fraction = resample_to_voxel_size(mask, voxel_mm / 2, voxel_mm)
        return sample_volume(fraction, points).cpu().numpy()

    gray, white, csf = map(sample_fraction, (Tissue.GRAY, Tissue.WHITE, Tissue.CSF))
    return select_tissue_voxels(white, gray), select_tissue_voxels(csf, gray)


def compute_confounds(
    time_series: VoxelTimeSeries,
    white_matter_mask: np.ndarray,
    csf_mask: np.ndarray,
    band: BandpassFilter,
    sample_mask: np.ndarray,
) -> pd.DataFrame:
    """Compute tissue means, DVARS, aCompCor components and cosine drifts.

    Components are fitted after filtering and censoring, so that none models variance that those
    steps remove. A tissue with an empty mask has no columns.

    Parameters
    ----------
    time_series : VoxelTimeSeries
    white_matter_mask, csf_mask : ndarray of bool, shape (voxels,)
    band : BandpassFilter
    sample_mask : ndarray of bool, shape (volumes,)
        The retained volumes.

    Returns
    -------
    DataFrame with one row per volume
    """
    drifts = build_cosine_drifts(len(sample_mask), band.repetition_time)
    unfiltered_drifts = drifts if band.low_hz < DRIFT_HZ else drifts[:, :0]
    operator = build_denoising_operator(unfiltered_drifts, sample_mask, band)
    columns = {"global_signal": time_series.compute_mean_signal(slice(None))}
    columns |= compute_dvars(time_series)
    grams = []
    for name, voxel_mask in {"white_matter": white_matter_mask, "csf": csf_mask}.items():
        if voxel_mask.any():
            columns[name] = time_series.compute_mean_signal(voxel_mask)
            voxels = time_series.demeaned.compress(voxel_mask, axis=1)
            grams.append(_compute_gram_matrix(voxels, operator))
            components = _compute_components(grams[-1], operator, COMPONENT_COUNT)
            columns |= _number_columns(f"{name[0]}_comp_cor_", components)
    if grams:
        components = _compute_components(np.sum(grams, axis=0), operator, None)
        columns |= _number_columns("a_comp_cor_", components)
    return pd.DataFrame(columns | _number_columns("cosine", drifts))


def build_cosine_drifts(volume_count: int, repetition_time: float) -> np.ndarray:
    """Return the (volumes, drifts) discrete cosines that are slower than `DRIFT_HZ`."""
    orders = np.arange(1, int(2 * volume_count * repetition_time * DRIFT_HZ) + 1)
    phases = np.pi / volume_count * np.outer(np.arange(volume_count) + 0.5, orders)
    return np.sqrt(2 / volume_count) * np.cos(phases)


def compute_dvars(time_series: VoxelTimeSeries) -> dict[str, np.ndarray]:
    """Return DVARS, scaled to a median intensity of 1000, and its standardized form.

    The standardization is that of Nichols (2013).
    """
    squares, expected_sum = np.zeros(len(time_series.demeaned) - 1), 0.0
    for block in time_series.split_blocks():
        differences = np.diff(block, axis=0)
        squares += np.einsum("tv,tv->t", differences, differences)
        lagged_products = np.einsum("tv,tv->v", block[1:], block[:-1])
        autocorrelation = lagged_products / np.einsum("tv,tv->v", block, block)
        ordered = np.sort(block.T.copy())
        iqr = ordered[:, 3 * (len(block) - 1) // 4] - ordered[:, (len(block) - 1) // 4]
        expected_sum += (np.sqrt(2 * (1 - autocorrelation)) * iqr / 1.349).sum()
    voxel_count = len(time_series.baseline)
    rms_difference = np.r_[np.nan, np.sqrt(squares / voxel_count)]
    return {
        "dvars": rms_difference * 1000 / np.median(time_series.baseline),
        "std_dvars": rms_difference * voxel_count / expected_sum,
    }


def add_missing_confounds(confounds: pd.DataFrame, computed: pd.DataFrame) -> pd.DataFrame:
    """Add the `computed` columns that `confounds` lacks. Numbered columns form one family."""
    families = {name.rstrip(digits) for name in confounds}
    missing_names = [name for name in computed if name.rstrip(digits) not in families]
    return confounds.join(computed[missing_names])


def expand_confounds(table: pd.DataFrame) -> pd.DataFrame:
    """Add the derivatives and squares of the motion parameters and tissue means."""
    signals = table.filter(SIGNAL_COLUMNS)
    linear = signals.join(signals.diff().add_suffix("_derivative1"))
    expanded = linear.join((linear**2).add_suffix("_power2"))
    return expanded.join(table.drop(columns=expanded.columns, errors="ignore"))


def select_confounds(table: pd.DataFrame, groups: Sequence[str], low_hz: float) -> pd.DataFrame:
    """Return the columns of the confound `groups`. A derivative's first row repeats its second."""
    names = []
    for pattern in (pattern for group in groups for pattern in CONFOUND_GROUPS[group]):
        if not (matches := [name for name in table if re.fullmatch(pattern, name)]):
            raise ExcludedError(
                f"The confound {pattern} cannot be computed: the scan has no voxel of that "
                "tissue. Choose --confounds that do not include it."
            )
        names += matches
    if "high_pass" in groups and low_hz < DRIFT_HZ:  # otherwise the filter removes the drifts
        names += list(table.filter(like="cosine"))
    return table[list(dict.fromkeys(names))].bfill()


def scrub_volumes(sample_mask: np.ndarray, std_dvars: np.ndarray) -> np.ndarray:
    """Also censor volumes of high DVARS, then segments shorter than `SCRUB_MIN_VOLUMES`."""
    retained_mask = sample_mask & ~(std_dvars > SCRUB_MAX_DVARS)
    return ndimage.binary_opening(retained_mask, np.ones(SCRUB_MIN_VOLUMES))


def build_task_regressors(events: pd.DataFrame, frame_times: np.ndarray) -> pd.DataFrame:
    """Convolve each trial type with SPM's HRF and its temporal derivative.

    Parameters
    ----------
    events : DataFrame
        With the columns `onset`, `duration` (both in seconds) and `trial_type`.
    frame_times : ndarray of shape (volumes,)
        In seconds.

    Returns
    -------
    DataFrame with one row per volume
        A condition with no response at any of `frame_times` has no column.
    """
    from nilearn.glm.first_level import compute_regressor

    columns: dict[str, np.ndarray] = {}
    for condition, trials in events[events["onset"] < frame_times[-1]].groupby("trial_type"):
        timing = (trials["onset"], trials["duration"], np.ones(len(trials)))
        min_onset = min(trials["onset"].min() - frame_times[0], 0) - 1
        model = compute_regressor(timing, "spm + derivative", frame_times, min_onset=min_onset)[0]
        if model.any():
            columns[f"task_{condition}"], columns[f"task_{condition}_derivative1"] = model.T
    return pd.DataFrame(columns, index=range(len(frame_times)))


def _compute_gram_matrix(demeaned: np.ndarray, operator: np.ndarray) -> np.ndarray:
    """Return the (volumes, volumes) Gram matrix of voxels with unit norm after `operator`."""
    scaled = demeaned / (np.linalg.norm(operator.astype(np.float32) @ demeaned, axis=0) + 1e-12)
    return (scaled @ scaled.T).astype(float)


def _compute_components(gram: np.ndarray, operator: np.ndarray, count: int | None) -> np.ndarray:
    """Return the combinations of voxels that `operator` maps to their principal components."""
    variances, vectors = np.linalg.eigh(operator @ gram @ operator.T)
    variances, vectors = variances[::-1], vectors[:, ::-1]
    count = count or 1 + int(np.argmax(variances.cumsum() >= COMBINED_VARIANCE * variances.sum()))
    count = min(count, int(np.count_nonzero(variances > 1e-5 * variances[0])))
    return gram @ (operator.T @ vectors[:, :count]) / variances[:count]


def _number_columns(prefix: str, columns: np.ndarray) -> dict[str, np.ndarray]:
    return {f"{prefix}{number:02}": column for number, column in enumerate(columns.T)}
