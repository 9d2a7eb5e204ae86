"""Results that were retained after a failed rerun, and whether a group analysis may use them."""

import logging

from bids_app.io.connectomes.runs import StageRunKey
from bids_app.io.records import ProvenanceRecord

log = logging.getLogger(__name__)


def find_outdated_runs(records: dict[StageRunKey, ProvenanceRecord]) -> dict[StageRunKey, str]:
    """Return the exclusion reason of each run whose results a failed rerun has made outdated.

    Results are outdated if other runs were reprocessed as the rerun requested, or if only the
    input files have changed. The use of any other such results is logged.
    """
    methods = {_get_method(record) for record in records.values() if not record.failed_rerun}
    reasons, retained_names = {}, []
    for key, record in records.items():
        if (rerun := record.failed_rerun) is None:
            continue
        if _get_method(rerun) == _get_method(record):
            is_outdated, difference = rerun.input_hash != record.input_hash, "input files"
        else:
            is_outdated, difference = _get_method(rerun) in methods, "settings or algorithms"
        if is_outdated:
            reasons[key] = (
                "Its latest rerun gave no result, and its earlier results have other "
                f"{difference}. {rerun.result.failure_reason}"
            )
        else:
            retained_names.append(record.name)
    if retained_names:
        log.warning(
            "The latest rerun gave no result for %d runs, such as %s. Their earlier results are "
            "used, with the settings in their sidecars.",
            *(len(retained_names), retained_names[0]),
        )
    return reasons


def _get_method(record: ProvenanceRecord) -> tuple:
    return record.stage, record.settings_hash, *sorted(record.algorithm_versions.items())
