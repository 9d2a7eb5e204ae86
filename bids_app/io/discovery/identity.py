"""Which raw and preprocessed files belong to the same session and run."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from bids_app.io.discovery.layout import BidsFile
from bids_app.io.names import build_name, get_common_name, parse_name

# Entities that distinguish the images of one run.
VERSION_ENTITIES = ("echo", "part", "space", "cohort", "res", "den", "desc", "hash")
RunKey = frozenset[tuple[str, str]]


def get_session_name(file: BidsFile) -> str:
    """Return `sub-01` or `sub-01_ses-1`, from the directories that contain `file`."""
    return "_".join(file.path.relative_to(file.root).parts[:-2])


def get_run_name(file: BidsFile) -> str:
    """Return the entities that all images of a run share, in the order written."""
    entities = build_name(file.labels, ("sub", "ses", *VERSION_ENTITIES))
    return "_".join(filter(None, [get_session_name(file), entities]))


def get_run_entities(file: BidsFile) -> RunKey:
    """Return the entities of `get_run_name`, unordered."""
    return frozenset(parse_name(get_run_name(file)).items())


def get_scan_name(files: Sequence[BidsFile]) -> str:
    """Return the run entities that all `files` share."""
    return get_common_name([get_run_name(file) for file in files])


@dataclass(frozen=True)
class RunMatcher:
    """Matches runs across datasets, whatever their entity order and zero padding.

    Some fMRIPrep versions rename `run-01` to `run-1`. Where one dataset has both, they are
    different runs; `colliding_keys` lists those, which match only as written.
    """

    colliding_keys: frozenset[RunKey]

    @classmethod
    def from_datasets(cls, datasets: Iterable[Iterable[BidsFile]]) -> Self:
        """Find the colliding run indices among each dataset's BOLD images."""
        colliding_keys: set[RunKey] = set()
        for files in datasets:
            runs = {get_run_entities(file) for file in files if file.has_entities(suffix="bold")}
            counts = Counter(map(_strip_run_padding, runs))
            colliding_keys.update(key for key, count in counts.items() if count > 1)
        return cls(frozenset(colliding_keys))

    def get_key(self, file: BidsFile) -> RunKey:
        """Return a key that is equal for all files of one run."""
        entities = get_run_entities(file)
        unpadded = _strip_run_padding(entities)
        return entities if unpadded in self.colliding_keys else unpadded


def group_by(
    files: Iterable[BidsFile], key: Callable[[BidsFile], Hashable]
) -> list[list[BidsFile]]:
    """Group the files that share a key, preserving their order."""
    groups: dict[Hashable, list[BidsFile]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return list(groups.values())


def _strip_run_padding(entities: RunKey) -> RunKey:
    return frozenset((key, label.lstrip("0") if key == "run" else label) for key, label in entities)
