"""QC check, metrics and report slices of the subcortical nuclei."""

import numpy as np

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import compute_volume_ml
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.segmentation.nuclei import NucleusSegmentation
from bids_app.imaging.tissue_labels import NUCLEUS_NAMES
from bids_app.imaging.views import compute_slice_coordinates
from bids_app.imaging.volume import Volume
from bids_app.qc.checks import QCCheck, build_check

MIN_NONLINEAR_CORRELATION, MIN_AFFINE_CORRELATION = 0.75, 0.5
MIN_RETAINED_FRACTION = 0.6


def check_nuclei(nuclei: NucleusSegmentation, *, nonlinear: bool) -> QCCheck:
    """Check that the priors fit the image, and that each nucleus has gray matter intensities."""
    min_correlation = MIN_NONLINEAR_CORRELATION if nonlinear else MIN_AFFINE_CORRELATION
    reasons = [f"Correlation with the template around the nuclei is {nuclei.correlation:.2f}."]
    if nuclei.correlation < min_correlation:
        reasons.append(f"At least {min_correlation:.2f} is expected.")
    shrunk_names = np.compress(nuclei.retained_fractions < MIN_RETAINED_FRACTION, NUCLEUS_NAMES)
    if len(shrunk_names):
        reasons.append(
            f"Under {MIN_RETAINED_FRACTION:.0%} of the expected volume is gray matter, which "
            f"suggests a lesion, severe atrophy or misalignment: {', '.join(shrunk_names)}."
        )
    return build_check("Subcortical nuclei", len(reasons) > 1, " ".join(reasons))


def compute_nucleus_metrics(nuclei: NucleusSegmentation) -> dict[str, float]:
    """Return the subcortical columns of the quality table."""
    return {"nuclei_correlation": nuclei.correlation, "nuclei_ml": compute_volume_ml(nuclei.labels)}


def extract_nucleus_plot_data(
    anatomy: Anatomy, nuclei: NucleusSegmentation, atlas_nuclei: Volume
) -> dict[str, np.ndarray]:
    """Return magnified slices of the nuclei, and of the template-space `atlas_nuclei` as warped."""
    if not nuclei.labels.data[::2, ::2, ::2].any():
        return {}
    points = compute_slice_coordinates(nuclei.labels)
    template_points = anatomy.normalization.map_to_template(points)
    slices = {
        "nuclei_t1w": sample_volume(anatomy.brain, points).half(),
        "nuclei_warped": sample_volume(atlas_nuclei, template_points, "nearest").byte(),
        "nuclei": sample_volume(nuclei.labels, points, "nearest").byte(),
    }
    return {name: values.numpy() for name, values in slices.items()}
