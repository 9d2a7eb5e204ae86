"""Migrations of stored JSON from earlier format versions. Files on disk are not modified."""

from typing import Any

from bids_app.io.hashing import compute_hash

# Format 1 stored only the package version. These are the algorithm versions of its releases.
RELEASE_ALGORITHM_VERSIONS = {"0.1.0": 1, "0.2.0": 2, "0.2.1": 2}
UNKNOWN_ALGORITHM_VERSION = 0


def migrate_record_v1(content: dict[str, Any]) -> dict[str, Any]:
    """Convert a provenance record from format 1 (connectomap 0.1.0 to 0.2.1) to format 2.

    The `key` of format 1 combined the inputs, the settings and the package version, so the input
    hash cannot be recovered. An atlas with no entry in `atlas_keys` was processed by an earlier
    release with the same settings, and becomes a retained record.
    """
    record: dict[str, Any] = {k: v for k, v in content.items() if k != "key"} | {
        "input_hash": None,
        "settings_hash": compute_hash(content["settings"]),
        "algorithm_versions": _get_algorithm_versions(content["software"], content["stage"]),
        "retained": [],
        "failed_rerun": None,
    }
    older_atlases = [name for name in content["atlases"] if name not in content["atlas_keys"]]
    if not older_atlases or not content["atlas_keys"]:
        return record
    older_outputs = [
        path
        for path in content["outputs"]
        if any(f"_atlas-{name}_" in path for name in older_atlases)
    ]
    retained = record | {
        "algorithm_versions": _get_algorithm_versions({}, content["stage"]),
        "atlases": older_atlases,
        "atlas_keys": {},
        "saved": [],
        "outputs": older_outputs,
    }
    return record | {
        "atlases": [name for name in content["atlases"] if name not in older_atlases],
        "outputs": [path for path in content["outputs"] if path not in older_outputs],
        "retained": [retained],
    }


def migrate_training_methods(methods: dict[str, Any], software: dict[str, str]) -> dict[str, Any]:
    """Add the algorithm version to the BOLD methods that an analysis up to 0.2.1 stored."""
    if methods.get("pipeline") != "connectomap":
        return methods
    return {"the algorithm version": _get_algorithm_versions(software, "func")} | methods


def migrate_training_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Add the confound fields that `models/training.json` lacked up to 0.2.1."""
    if "adjust" in content:
        return content
    return {"adjust": None, "confounds": (), "site_column": None} | content


def _get_algorithm_versions(software: dict[str, str], stage: str) -> dict[str, int]:
    release = software.get("connectomap", "")
    version = RELEASE_ALGORITHM_VERSIONS.get(release, UNKNOWN_ALGORITHM_VERSION)
    return dict.fromkeys(("anat", stage), version)
