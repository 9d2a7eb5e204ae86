"""The group level: `level` loads the `group_data`, builds a `plan`, and runs its `experiments`."""
