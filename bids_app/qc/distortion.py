"""Quality checks of susceptibility distortion correction."""

import math
from collections.abc import Sequence

from bids_app.imaging.distortion.displacement import PhaseEncoding
from bids_app.imaging.distortion.field_registration import FieldFit
from bids_app.qc.checks import QCCheck, QCStatus, StageResult, build_check

SCALE_TOLERANCE = 0.1
NO_CORRECTION_PREFIX = "Not corrected: "


def describe_no_correction(cause: str, status: QCStatus) -> StageResult:
    """Return the check and the methods entry of a scan without distortion correction."""
    check = QCCheck("Distortion", status, f"{NO_CORRECTION_PREFIX}{cause}.")
    return StageResult([check], steps={"no_distortion_correction": {}})


def describe_field_fit(
    fit: FieldFit,
    encoding: PhaseEncoding,
    *,
    method: str,
    is_signed: bool,
    readout_key: str,
    warnings: Sequence[str],
) -> StageResult:
    """Return the check and the methods entry of a distortion correction.

    Parameters
    ----------
    fit : FieldFit
    encoding : PhaseEncoding
        Phase encoding of the corrected scan.
    method : str
        Type of field map, as the report names it.
    is_signed : bool
        Whether the sidecars determine the sign of the correction.
    readout_key : str
        Sidecar key from which the readout time was derived.
    warnings : sequence of str
        Appended to the reason. Any warning gives the status `CHECK`.

    Returns
    -------
    StageResult
    """
    shift_mm = fit.amplitude_hz * encoding.displacement_mm_per_hz
    notes = [f"Corrected displacements of up to about {shift_mm:.1f} mm ({method})."]
    if not is_signed:
        notes.append("The sidecars give no phase-encoding sign, so it was taken from the images.")
    if readout_key.startswith(("Estimated", "Assumed")):
        notes.append(f"The readout time, {encoding.readout_seconds:.3g} s, is from {readout_key}.")
    parameters = {
        "method": method,
        "rescaled": fit.scale != 1 or not is_signed,
        "estimated_readout": readout_key.startswith("Estimated"),
    }
    check = build_check("Distortion", bool(warnings), " ".join(notes), " ".join(warnings))
    return StageResult([check], steps={"distortion": parameters})


def list_scale_warnings(scale: float, filename: str, is_signed: bool) -> list[str]:
    """Return warnings if the sign or the magnitude of `scale` contradicts the sidecars."""
    warnings = []
    if scale < 0 and is_signed:
        warnings.append(
            f"{filename} fits the field only with its sign reversed, so it was reversed. "
            "PhaseEncodingDirection, or the sign of the field map, is wrong."
        )
    if not math.isclose(abs(scale), 1, rel_tol=SCALE_TOLERANCE):
        warnings.append(
            f"{filename} fits the field only at {abs(scale):.3g} times its stated size, so "
            "it was rescaled. A readout time, or the field map's Units or echo times, is wrong."
        )
    return warnings
