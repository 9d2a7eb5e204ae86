"""Access to the TemplateFlow archive. Only requested files that are not cached are downloaded."""

from pathlib import Path

from bids_app.errors import MissingInputError


def list_template_files(space: str, pattern: str) -> list[Path]:
    """List a template's files, cached or not, finest first. `Name+2` selects cohort 2."""
    try:
        from templateflow.conf.cache import CacheConfig  # importing initializes an empty cache
    except OSError as error:
        raise MissingInputError(
            f"TemplateFlow cannot set up its cache ({error}). Set TEMPLATEFLOW_HOME to a writable "
            "directory, or to a populated cache."
        ) from error
    name, _, cohort = space.partition("+")
    directory = CacheConfig().root / f"tpl-{name}" / (cohort and f"cohort-{cohort}")
    return sorted(directory.glob(pattern))


def fetch_file(path: Path) -> Path:
    """Return a listed file, downloading it first if it is only a placeholder."""
    if path.is_file() and path.stat().st_size:
        return path
    from templateflow import TemplateFlowClient

    client = TemplateFlowClient()
    try:
        client.get(**client.cache.layout.parse_file_entities(path), raise_empty=True)
    except BaseException as error:  # the client raises bare exceptions too
        if path.is_file() and path.stat().st_size:
            path.write_bytes(b"")  # a partial download would count as cached
        if not isinstance(error, Exception):
            raise
        raise MissingInputError(
            f"{path.name} is not in the TemplateFlow cache at {client.cache.config.root}, and "
            f"could not be downloaded ({type(error).__name__}). Run connectomap-fetch on a "
            "machine with a network, and set TEMPLATEFLOW_HOME to a copy of its cache."
        ) from error
    return path
