"""Templates and parcellations, by name or by path."""

from bids_app.atlases.atlas import Atlas, load_atlas
from bids_app.atlases.sources import AtlasSource, find_atlas, find_atlases
from bids_app.atlases.templates import load_template

__all__ = ["Atlas", "AtlasSource", "find_atlas", "find_atlases", "load_atlas", "load_template"]
