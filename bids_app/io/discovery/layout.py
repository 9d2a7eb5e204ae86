"""One participant's files in a BIDS dataset, with their entities and inherited metadata.

pybids supplies the entity names that filter files use. `BIDSLayout` is not used: it indexes the
whole dataset, which takes minutes for a large one, and fails on any participant's invalid sidecar.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from bids.layout import Config, parse_file_entities

from bids_app.errors import InvalidDatasetError
from bids_app.io.files import read_json
from bids_app.io.inheritance import find_inherited
from bids_app.io.names import get_suffix, parse_name
from bids_app.io.scans import ImageFile

NIFTI_EXTENSIONS = (".nii", ".nii.gz")
DATATYPES = ("anat", "func", "dwi", "fmap")
UNSUPPORTED_DATATYPES = ("perf", "pet", "mrs")
EXTRA_ENTITIES = {"cohort", "hash"}  # written by fMRIPrep, and unknown to pybids
# File name endings of fMRIPrep before version 1.2, and their current equivalents.
LEGACY_ENDINGS = {
    r"_(bold|T1w)(_space-[^_]+)?_preproc\.": r"\2_desc-preproc_\1.",
    r"_(bold|T1w)(_space-[^_]+)?_brainmask\.": r"\2_desc-brain_mask.",
    r"_bold_confounds\.": "_desc-confounds_timeseries.",
}


@dataclass(frozen=True)
class BidsFile:
    """A file, and the root of its dataset."""

    root: Path
    path: Path

    @cached_property
    def _filename(self) -> str:
        name = self.path.name
        for old, new in LEGACY_ENDINGS.items():
            name = re.sub(old, new, name)
        return name

    @cached_property
    def entities(self) -> dict[str, Any]:
        """The entities by pybids' names, with `suffix`, `extension` and `datatype`."""
        path = f"/{self.path.parent.name}/{self._filename}"
        entities = parse_file_entities(path, _load_entity_definitions())
        return entities | {key: self.labels[key] for key in EXTRA_ENTITIES & self.labels.keys()}

    @cached_property
    def labels(self) -> dict[str, str]:
        """The entities by the keys of the file name, in the order written."""
        return parse_name(self._filename)

    @property
    def suffix(self) -> str:
        """The suffix of the file name, such as `bold`."""
        return get_suffix(self._filename)

    @property
    def space(self) -> str | None:
        """The space, with its cohort as `--template` spells it: `MNIPediatricAsym+2`."""
        return "+".join(filter(None, map(self.labels.get, ("space", "cohort")))) or None

    @cached_property
    def image_file(self) -> ImageFile:
        """The file with its metadata; nearer sidecars override those above them."""
        metadata: dict[str, Any] = {}
        for sidecar in reversed(self._find_inherited(f"{self.suffix}.json")):
            if not isinstance(content := read_json(sidecar), dict):
                raise InvalidDatasetError(
                    f"{sidecar} must contain a JSON object (keys and values in braces), not a "
                    f"{type(content).__name__}. Correct the sidecar."
                )
            metadata |= content
        return ImageFile(self.path, {key: v for key, v in metadata.items() if v is not None})

    def matches(self, other: "BidsFile", *ignored: str) -> bool:
        """Return whether both have the same entities, in any order, apart from `ignored` keys."""
        return all(key in ignored for key, _ in self.labels.items() ^ other.labels.items())

    def has_entities(self, **expected: Any) -> bool:
        """Return whether each entity equals its value, or is in its tuple; None means absent."""
        return all(
            self.entities.get(entity) in (value if isinstance(value, tuple) else (value,))
            for entity, value in expected.items()
        )

    def is_same_session(self, other: "BidsFile") -> bool:
        """Return whether both have the same session entity, or neither has one."""
        return self.has_entities(session=other.entities.get("session"))

    def find_associated_file(self, suffix: str, extension: str) -> Path | None:
        """Return the nearest inherited file with this suffix and extension: `events`, `.tsv`."""
        return next(iter(self._find_inherited(suffix + extension)), None)

    def _find_inherited(self, ending: str) -> list[Path]:
        return find_inherited(self.root, self.path, ending, self.labels)


def list_participants(root: Path) -> set[str]:
    """Return the participant IDs of a dataset, with their `sub-` prefix."""
    return {path.name for path in root.glob("sub-*/")}


def list_files(
    root: Path, participant: str, datatypes: Sequence[str] = DATATYPES
) -> list[BidsFile]:
    """Return a participant's files of `datatypes`, including broken symbolic links."""
    sessions = [root / participant, *sorted((root / participant).glob("ses-*/"))]
    directories = (session / datatype for session in sessions for datatype in datatypes)
    paths = (path for directory in directories for path in sorted(directory.glob("[!.]*")))
    return [BidsFile(root, path) for path in paths]


def get_entity_names() -> set[str]:
    """Return the names that a filter may use."""
    return {entity.name for entity in _load_entity_definitions()} | EXTRA_ENTITIES


@cache
def _load_entity_definitions() -> list[Any]:
    return [e for name in ("bids", "derivatives") for e in Config.load(name).entities.values()]
