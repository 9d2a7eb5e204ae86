"""Joining session-level phenotypes to scans."""

import pytest

from tests.io.cohorts import (
    get_exclusion_reasons,
    load_cohort,
    simulate_run,
    write_description,
    write_matrix_file,
)

HEADER = "participant_id\tsession_id\tscore\n"
SCANS = ["sub-a_ses-postop", "sub-a_ses-preop", "sub-b_ses-postop", "sub-b_ses-preop"]


@pytest.fixture
def root(tmp_path):
    root = write_description(tmp_path / "input")
    for seed, name in enumerate(SCANS):
        write_matrix_file(root, f"{name}_task-rest", simulate_run(seed)[1])
    (root / "participants.tsv").write_text("participant_id\tscore\nsub-a\t10.5\nsub-b\t20.5\n")
    return root


def load_with_session_rows(root, rows):
    (root / "sessions.tsv").write_text(HEADER + "\n".join("\t".join(row.split()) for row in rows))
    return load_cohort(root, target="score")


@pytest.mark.parametrize("missing_value", ["n/a", "NA", ""])
def test_load_missing_session_value_is_excluded_not_baseline(root, missing_value):
    rows = ["a preop 1.5", f"a postop {missing_value}", "b preop 3.5", "b postop 4.5"]
    group_data = load_with_session_rows(root, rows)
    assert group_data.cohort.table["truth"].tolist() == [1.5, 4.5, 3.5]
    assert get_exclusion_reasons(group_data) == {
        "sub-a_ses-postop_task-rest": "Its score is missing."
    }


def test_load_ids_in_another_letter_case_are_matched(root):
    rows = ["a PreOp 1.5", "a ses-PostOp 2.5", "B PREOP 3.5", "sub-B postop 4.5"]
    group_data = load_with_session_rows(root, rows)
    assert group_data.cohort.table["truth"].tolist() == [2.5, 1.5, 4.5, 3.5]
    assert get_exclusion_reasons(group_data) == {}


def test_load_misspelled_session_is_excluded_with_both_spellings(root):
    rows = ["a preop 1.5", "a post-op 2.5", "b preop 3.5", "b postop 4.5"]
    (reason,) = get_exclusion_reasons(load_with_session_rows(root, rows)).values()
    assert "ses-postop has no row with score in sessions.tsv, which lists ses-post-op" in reason


def test_load_unlisted_follow_up_does_not_get_the_baseline(root):
    group_data = load_with_session_rows(root, ["a preop 10.5", "b preop 20.5", "b postop 4.5"])
    assert list(get_exclusion_reasons(group_data)) == ["sub-a_ses-postop_task-rest"]


def test_load_participant_without_session_rows_uses_participant_row(root):
    group_data = load_with_session_rows(root, ["a preop 1.5", "a postop 2.5"])
    assert group_data.cohort.table["truth"].tolist() == [2.5, 1.5, 20.5, 20.5]
