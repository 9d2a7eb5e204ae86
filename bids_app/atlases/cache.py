"""Cache keys of the atlases and template registrations that are stored in the work directory."""

from pathlib import Path

from bids_app.io.hashing import compute_hash

# Increment when a change to atlas reading, region tables or template registration alters results.
ALGORITHM_VERSION = 2


def compute_atlas_cache_key(*paths: Path) -> str:
    """Hash the algorithm version and the input files of a cached result."""
    return compute_hash([ALGORITHM_VERSION, paths])
