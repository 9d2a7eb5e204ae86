"""Parsing of the `--use-plugin` file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from bids_app.errors import UsageError
from bids_app.io.files import require_file
from bids_app.settings import Settings

SettingsT = TypeVar("SettingsT", bound=Settings)

# The local executor replaces these plugins, which hang when a worker process is killed.
LOCAL_PLUGINS = ("MultiProc", "LegacyMultiProc")
# nipype's other plugins submit the whole graph to the scheduler, and return before it has run.
NIPYPE_PLUGINS = ("Linear", "SLURM", "SGE", "PBS", "LSF", "OAR", "Condor")


@dataclass(frozen=True)
class Plugin:
    """A nipype plugin's name and its `plugin_args`."""

    name: str
    arguments: dict[str, Any]


def read_plugin(path: Path) -> Plugin:
    """Read a YAML file in fMRIPrep's plugin format."""
    try:
        content = yaml.safe_load(require_file(path).read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"Invalid YAML in {path}: {error}") from error
    names = {name.lower(): name for name in LOCAL_PLUGINS + NIPYPE_PLUGINS}
    if not isinstance(content, dict) or str(content.get("plugin")).lower() not in names:
        raise UsageError(f"{path} needs a line `plugin: NAME`: {', '.join(names.values())}.")
    return Plugin(names[content["plugin"].lower()], dict(content.get("plugin_args") or {}))


def resolve_local_plugin(settings: SettingsT) -> SettingsT:
    """Replace a local plugin by its limits `n_procs` and `memory_gb`. Options take precedence."""
    plugin = read_plugin(settings.use_plugin) if settings.use_plugin else None
    if plugin is None or plugin.name not in LOCAL_PLUGINS:
        return settings
    nprocs, memory_gb = limits = [plugin.arguments.get(key) for key in ("n_procs", "memory_gb")]
    if not all(limit is None or (type(limit) in (int, float) and limit > 0) for limit in limits):
        raise UsageError(
            f"In {settings.use_plugin}, n_procs is {nprocs!r} and memory_gb is {memory_gb!r}. "
            "Use positive numbers, or omit them."
        )
    return replace(
        settings,
        use_plugin=None,
        nprocs=settings.nprocs or (int(nprocs) if nprocs else None),
        mem=settings.mem or (round(1024 * memory_gb) if memory_gb else None),
    )
