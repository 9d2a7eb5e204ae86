"""Confound strategies, and the fMRIPrep columns that each selects."""

from collections.abc import Sequence
from itertools import product

from bids_app.errors import UsageError

MOTION_COLUMNS = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
SIGNALS = {
    "motion": MOTION_COLUMNS,
    "wm_csf": ("white_matter", "csf"),
    "global_signal": ("global_signal",),
}
SIGNAL_COLUMNS = [column for columns in SIGNALS.values() for column in columns]
EXPANSIONS = {
    "basic": ("",),
    "derivatives": ("", "_derivative1"),
    "power2": ("", "_power2"),
    "full": ("", "_derivative1", "_power2", "_derivative1_power2"),
}
COMPONENT_COUNT = 5  # for each tissue (Muschelli et al., 2014)

# Each group is a list of patterns, every one of which must match a column. `scrub` only censors.
CONFOUND_GROUPS = {
    f"{name}-{model}": [column + suffix for column, suffix in product(columns, suffixes)]
    for (name, columns), (model, suffixes) in product(SIGNALS.items(), EXPANSIONS.items())
} | {
    "anat_separated": [f"{tissue}_comp_cor_0[0-{COMPONENT_COUNT - 1}]" for tissue in "wc"],
    "anat_combined": [r"a_comp_cor_\d+"],
    "high_pass": [],
    "scrub": [],
}
STRATEGIES = {
    "default": ("motion-full", "anat_separated", "high_pass"),
    "dsbgm": ("motion-basic", "wm_csf-basic"),
    "none": (),
    # nilearn's
    "simple": ("motion-full", "wm_csf-basic", "high_pass"),
    "scrubbing": ("motion-full", "wm_csf-full", "high_pass", "scrub"),
    "compcor": ("motion-full", "anat_combined", "high_pass"),
    "motion": ("motion-full",),
    "wm_csf": ("wm_csf-basic",),
    "global_signal": ("global_signal-basic",),
    # XCP-D's
    "24P": ("motion-full",),
    "27P": ("motion-full", "wm_csf-basic", "global_signal-basic"),
    "36P": ("motion-full", "wm_csf-full", "global_signal-full"),
    "acompcor": ("motion-derivatives", "anat_separated", "high_pass"),
    "acompcor_gsr": ("motion-derivatives", "anat_separated", "high_pass", "global_signal-basic"),
    "gsr_only": ("global_signal-basic",),
}


def resolve_confound_groups(names: Sequence[str]) -> list[str]:
    """Expand case-insensitive `names` of strategies and groups to keys of `CONFOUND_GROUPS`."""
    groups_by_name = {name.lower(): groups for name, groups in STRATEGIES.items()}
    groups_by_name |= {group: (group,) for group in CONFOUND_GROUPS}
    if unknown := [name for name in names if name.lower() not in groups_by_name]:
        raise UsageError(
            f"--confounds has the unknown value {unknown[0]!r}. Choose among "
            f"{', '.join(STRATEGIES)}, or the groups {', '.join(CONFOUND_GROUPS)}."
        )
    if len(names) > 1 and "none" in map(str.lower, names):
        raise UsageError("--confounds none cannot be combined with other confounds.")
    return list(dict.fromkeys(group for name in names for group in groups_by_name[name.lower()]))
