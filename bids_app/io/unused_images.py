"""The stored list of a participant's input images that the latest run did not read."""

from collections.abc import Iterable
from pathlib import Path

from bids_app.io.files import read_json, write_json
from bids_app.io.scans import UnusedImage


def read_unused_images(root: Path, participant: str) -> dict[str, str]:
    """Return the reason for each unused image, by its relative path."""
    path = _get_path(root, participant)
    return read_json(path) if path.exists() else {}


def update_unused_images(root: Path, participant: str, images: Iterable[UnusedImage]) -> bool:
    """Store the list, and return whether it differs from the one stored before."""
    reasons = {image.path: image.reason for image in images}
    is_changed = reasons != read_unused_images(root, participant)
    if is_changed:
        write_json(_get_path(root, participant), reasons)
    return is_changed


def _get_path(root: Path, participant: str) -> Path:
    return root / participant / "log" / "unused_images.json"
