"""The quality metrics that the stages record: one row for each column of `quality.tsv`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class QualityMetric:
    """How to label, flag and plot one quality metric.

    Attributes
    ----------
    column : str
        Key in `StageResult.metrics`, and column of the quality table.
    label, unit : str
        Display name and unit. The unit is empty for a dimensionless metric.
    worse : {"high", "low"} or None
        The side on which a value is an outlier. None flags both sides.
    plotted_stages : tuple of str
        Stages for which the group report plots the distribution. Its tables list every metric.
    """

    column: str
    label: str
    unit: str = ""
    worse: Literal["high", "low"] | None = None
    plotted_stages: tuple[str, ...] = ()

    @property
    def display_label(self) -> str:
        """The label with its unit, such as `Mean FD (mm)`."""
        return f"{self.label} ({self.unit})" if self.unit else self.label


QUALITY_METRICS = {
    metric.column: metric
    for metric in (
        QualityMetric("template_correlation", "Template correlation", "r", "low", ("anat",)),
        QualityMetric("template_overlap", "Template overlap"),
        QualityMetric("brain_ml", "Brain volume", "mL", plotted_stages=("anat",)),
        QualityMetric("grey_ml", "Gray matter", "mL"),
        QualityMetric("white_ml", "White matter", "mL"),
        QualityMetric("csf_ml", "CSF", "mL"),
        QualityMetric("nuclei_ml", "Subcortical nuclei", "mL"),
        QualityMetric("nuclei_correlation", "Subcortical template correlation", "r", "low"),
        QualityMetric("mean_fd", "Mean FD", "mm", "high", ("func", "dwi")),
        QualityMetric("max_fd", "Max FD", "mm", "high"),
        QualityMetric("mean_dvars", "Mean DVARS", worse="high"),
        QualityMetric("minutes", "Retained duration", "min", "low", ("func",)),
        QualityMetric("tsnr", "tSNR", worse="low", plotted_stages=("func",)),
        QualityMetric("coregistration", "Coregistration quality", "", "low", ("func",)),
        QualityMetric("coverage", "Coverage", worse="low"),
        QualityMetric("degrees_of_freedom", "Degrees of freedom", worse="low"),
        QualityMetric("censored_share", "Volumes censored", "fraction", "high"),
        QualityMetric("noise_volumes", "Noise volumes dropped"),
        QualityMetric("outlier_volumes", "Intensity outliers"),
        QualityMetric("dropout_share", "Slices replaced", "fraction"),
        QualityMetric("snr", "SNR"),
        QualityMetric("unringing_change", "Change by unringing", "fraction", "high"),
        QualityMetric("bias_ratio", "Bias field range", "ratio", "high"),
        QualityMetric("density_error", "Fiber density error", "fraction", "high"),
        QualityMetric("mean_fa", "Mean FA"),
        QualityMetric("fibres", "Max fibers per voxel"),
        QualityMetric("connecting_share", "Streamlines assigned", "fraction", None, ("dwi",)),
        QualityMetric("repeatability", "Repeatability", "r"),
    )
}
