"""The BIDS inheritance principle: which sidecars and tables apply to a data file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from bids_app.io.names import parse_name

MAX_CACHED_DIRECTORIES = 256  # dataset roots, which may hold 10,000 entries, are never evicted


def find_inherited(
    root: Path, path: Path, ending: str, entities: Mapping[str, str] | None = None
) -> list[Path]:
    """Return the files that apply to `path` by inheritance, highest precedence first.

    Parameters
    ----------
    root : Path
        Root of the dataset that contains `path`.
    path : Path
        The data file.
    ending : str
        Suffix and extension of the files to find, such as `bold.json` or `events.tsv`.
    entities : mapping, optional
        Entities of the data file; by default, those of its name.
    """
    entities = parse_name(path.name) if entities is None else entities
    candidates = iterate_candidates(root, path.relative_to(root).parts[:-1], (ending,))
    return [file for file, required in candidates if required.items() <= entities.items()]


def iterate_candidates(
    root: Path, subdirectories: Sequence[str], endings: tuple[str, ...]
) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield each file with one of `endings` and its entities, from `subdirectories` up to `root`.

    Within a directory, the files with the most entities come first.
    """
    for depth in reversed(range(len(subdirectories) + 1)):
        yield from _list_directory("/".join([str(root), *subdirectories[:depth]]), endings)


def clear_directory_cache() -> None:
    """Discard the cached directory listings."""
    _list_directory.cache_clear()


@lru_cache(MAX_CACHED_DIRECTORIES)
def _list_directory(directory: str, endings: tuple[str, ...]) -> list[tuple[Path, dict[str, str]]]:
    names = os.listdir(directory) if Path(directory).is_dir() else []  # noqa: PTH208
    delimited_endings = tuple(f"_{ending}" for ending in endings)
    files = [
        (Path(directory, name), parse_name(name))
        for name in sorted(names)
        if f"_{name}".endswith(delimited_endings) and not name.startswith(".")
    ]
    return sorted(files, key=lambda file: -len(file[1]))
