"""The processed anatomy that the BOLD and DWI stages use."""

from dataclasses import dataclass

from bids_app.imaging.registration.normalization import Normalization
from bids_app.imaging.volume import Volume


@dataclass(frozen=True)
class Anatomy:
    """A participant's anatomical images, on one near-RAS grid that is cropped to the brain.

    Attributes
    ----------
    brain : Volume
        Bias-corrected T1w, 0 outside `mask`. Without a T1w, the resampled template.
    mask : Volume
        Boolean brain mask.
    tissue : Volume
        `Tissue` labels.
    regions : dict of str to Volume
        Label image of each atlas, by atlas name.
    normalization : Normalization
        Transforms to and from the template.
    has_t1w : bool
        Whether the images derive from the participant's T1w.
    """

    brain: Volume
    mask: Volume
    tissue: Volume
    regions: dict[str, Volume]
    normalization: Normalization
    has_t1w: bool

    @property
    def lesion(self) -> Volume:
        """The part of the mask that has no tissue class."""
        return self.mask.with_data(self.mask.data & (self.tissue.data == 0))
