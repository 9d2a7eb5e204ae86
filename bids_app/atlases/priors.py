"""Shape priors for fitting regions to a T1w, learned from labeled heads.

`python -m benchmarks.build_priors` regenerates `priors.npz`; `priors.LICENSE` has its sources.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bids_app.atlases.atlas import (
    Atlas,
    load_or_build,
    load_reference_segmentation,
    resample_to_template,
)
from bids_app.atlases.cache import compute_atlas_cache_key
from bids_app.atlases.parcellations import resample_to_grid
from bids_app.atlases.spaces import register_templates
from bids_app.atlases.templates import MNI_2009C, find_template_files, load_template
from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.sampling import to_tensor
from bids_app.imaging.segmentation.nuclei import NucleusPriors
from bids_app.imaging.volume import Volume
from bids_app.io.files import read_arrays

PRIORS_PATH = Path(__file__).with_name("priors.npz")
PRIOR_SIGMA_VOXELS = 1.3  # approximates the variation that a few heads do not sample


@dataclass(frozen=True)
class ShapePriors:
    """Priors for one template.

    Attributes
    ----------
    consensus : Volume
        The reference segmentation, with the DK82 labels voted by the heads and abagen's atlas.
    nuclei : NucleusPriors
        Probabilities of the subcortical nuclei.
    """

    consensus: Volume
    nuclei: NucleusPriors

    def refine_atlas(self, atlas: Atlas) -> Atlas:
        """Return DK82 with the consensus labels, and any other atlas unchanged."""
        if atlas.name != "DK82":
            return atlas
        labels = self.consensus.data * (self.consensus.data <= len(atlas.indices))
        return replace(atlas, labels=self.consensus.with_data(labels.astype(np.int32)))


def load_priors(template: str, cache_directory: Path, path: Path = PRIORS_PATH) -> ShapePriors:
    """Load the shape priors for a template.

    Parameters
    ----------
    template : str
        Name of the study's template.
    cache_directory : Path
        Directory in which the resampled labels and the template registration are cached.
    path : Path
        An `.npz` file in MNI152NLin2009cAsym, with the DK82 labels `consensus` on the grid of
        the reference segmentation, the (classes, x, y, z) counts `votes`, and `votes_to_world`.

    Returns
    -------
    ShapePriors
    """
    arrays = read_arrays(path)

    def build_arrays() -> dict[str, np.ndarray]:
        # The hindbrain is not stored: its cerebellum is AAL's, whose license is unclear.
        reference = load_reference_segmentation(MNI_2009C, cache_directory)
        voted = arrays["consensus"]
        hindbrain = (reference.data * (reference.data > voted.max())).astype(voted.dtype)
        labels = reference.with_data(np.where(voted, voted, hindbrain))
        return vars(resample_to_template(labels, MNI_2009C, template, cache_directory))

    key = compute_atlas_cache_key(path, *find_template_files(template))
    consensus = Volume(**load_or_build(cache_directory / f"consensus-{key}.npz", build_arrays))
    votes = gaussian_filter(to_tensor(arrays["votes"]), PRIOR_SIGMA_VOXELS)
    grid = Volume(arrays["votes"][0], arrays["votes_to_world"])
    nuclei = NucleusPriors(
        grid.with_data(resample_to_grid(load_template(MNI_2009C), grid)),
        votes.div_(votes.sum(0)).numpy(),
        register_templates(template, MNI_2009C, cache_directory),
    )
    return ShapePriors(consensus, nuclei)
