"""The parser of BIDS names, for files and for scans such as `sub-01_ses-1_task-rest`."""

import re
from collections.abc import Collection, Sequence

# Each part of an extension starts with a letter, so `desc-denoiseScrubbing.5` keeps its dot.
EXTENSION = re.compile(r"(\.[A-Za-z][A-Za-z0-9]*)*\Z")


def split_extension(name: str) -> tuple[str, str]:
    """Return the stem and the whole extension of a file name, such as `.ptseries.nii`."""
    stem = EXTENSION.sub("", name, count=1)
    return stem, name[len(stem) :]


def parse_name(name: str) -> dict[str, str]:
    """Return the `key-label` entities of a file or scan name, in the order written.

    Parameters
    ----------
    name : str
        A file name without directories, or a scan name.

    Returns
    -------
    dict
        The label of each entity, by its key.

    Examples
    --------
    >>> parse_name("sub-01_task-rest_bold.nii.gz")
    {'sub': '01', 'task': 'rest'}
    """
    pairs = (part.partition("-") for part in split_extension(name)[0].split("_"))
    return {key: label for key, hyphen, label in pairs if hyphen}


def get_suffix(name: str) -> str:
    """Return the suffix of a file name, such as `bold`; empty if the name ends with an entity."""
    last_part = split_extension(name)[0].rpartition("_")[2]
    return "" if "-" in last_part else last_part


def build_name(entities: dict[str, str], excluded_keys: Collection[str] = ()) -> str:
    """Join `entities` into a name, omitting `excluded_keys`."""
    return "_".join(f"{key}-{label}" for key, label in entities.items() if key not in excluded_keys)


def get_common_name(names: Sequence[str]) -> str:
    """Return the name made of the entities that all `names` share, in the order of the first."""
    first, *others = map(parse_name, names)
    differing = {key for key in first if any(other.get(key) != first[key] for other in others)}
    return build_name(first, differing)


def get_participant_id(name: str) -> str:
    """Return the participant ID of a scan name, with its `sub-` prefix."""
    return name.split("_")[0]


def parse_ids(name: str) -> tuple[str, str | None]:
    """Return the participant and the session of a scan's name, with their prefixes."""
    session = parse_name(name).get("ses")
    return get_participant_id(name), f"ses-{session}" if session else None
