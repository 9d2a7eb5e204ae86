import json

import pytest

from bids_app.errors import InvalidDatasetError, MissingInputError, UnusableDataError, UsageError
from tests.io.cohorts import (
    get_exclusion_reasons,
    load_cohort,
    simulate_run,
    write_description,
    write_matrix_file,
)

PARTICIPANT_LABELS = ["01", "02", "03", "04", "1"]
TABLE = (
    "participant_id\tsex\tage\n"
    "sub-01\tM\t20.5\nsub-02\tF\t31\nsub-03\tM\t42.25\nsub-04\tF\t53\nsub-1\tF\t64\n"
)
SEX, AGE = ["M", "F", "M", "F", "F"], [20.5, 31, 42.25, 53, 64]


@pytest.fixture
def root(tmp_path):
    root = write_description(tmp_path / "input")
    for label in PARTICIPANT_LABELS:
        write_matrix_file(root, f"sub-{label}_task-rest", simulate_run(0)[1])
    return root


def load_with_table(root, text, target, **options):
    (root / "participants.tsv").write_bytes(text.encode())
    return load_cohort(root, target=target, **options)


def load_with_scores(root, values, **options):
    rows = "".join(
        f"sub-{label}\t{value}\n" for label, value in zip(PARTICIPANT_LABELS, values, strict=True)
    )
    return load_with_table(root, f"participant_id\tscore\n{rows}", "score", **options)


def get_targets(group_data):
    return group_data.cohort.table["truth"].tolist()


def reverse_rows(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *reversed(rows)])


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\t", ","),
        lambda text: text.replace("\t", ";").replace(".", ","),
        lambda text: text.replace("\n", "\n\n\t\t\n"),
        lambda text: text.replace("\t", " \t "),
        lambda text: text.replace("participant_id\tsex\tage", "Participant_ID\tSEX\tAge"),
        lambda text: text.replace("sub-", ""),
        lambda text: text.replace("sub-03\tM", "sub-03\t m"),
        lambda text: text + "sub-02\tf\t31.0\n",
        reverse_rows,
    ],
)
def test_load_table_format_variants_are_equivalent(root, reformat):
    classes, numbers = (load_with_table(root, reformat(TABLE), name) for name in ("sex", "age"))
    assert (get_targets(classes), classes.cohort.classes) == (SEX, ("F", "M"))
    assert (get_targets(numbers), numbers.cohort.task) == (AGE, "regression")


def test_load_unmatched_participants_and_scans_are_listed(root):
    group_data = load_with_table(root, TABLE.replace("sub-01", "001"), "age")
    assert get_targets(group_data) == AGE[1:]
    assert "No connectome" in get_exclusion_reasons(group_data)["sub-001"]
    assert "no row" in get_exclusion_reasons(group_data)["sub-01_task-rest"]


@pytest.mark.parametrize("value", ["n/a", "NA", "", "89+", "20-25", ">90", "-9999"])
def test_load_non_numeric_entry_is_excluded_from_regression(root, value):
    group_data = load_with_scores(root, [value, *AGE[1:]])
    assert (get_targets(group_data), group_data.cohort.task) == (AGE[1:], "regression")
    assert list(get_exclusion_reasons(group_data)) == ["sub-01_task-rest"]


def test_load_words_among_numbers_raises(root):
    with pytest.raises(InvalidDatasetError, match="'about 30'"):
        load_with_scores(root, ["about 30", *AGE[1:]])


def test_load_thousands_separators_raises(root):
    with pytest.raises(InvalidDatasetError, match="'1 234,5'"):
        load_with_scores(root, ["1 234,5", "1 500", "2 100", "987", "1 800"])


def test_load_column_of_ranges_gives_classes_with_warning(root, caplog):
    group_data = load_with_scores(root, ["22-25", "36+", "22-25", "26-30", "36+"])
    assert group_data.cohort.classes == ("22-25", "26-30", "36+")
    assert "score is read as classes" in caplog.text


def test_load_two_codes_give_classes_with_original_spelling(root):
    cohort = load_with_scores(root, [1, 2, "1.0", 2, 1]).cohort
    assert (cohort.classes, cohort.y.tolist()) == (("1", "2"), [0, 1, 0, 1, 0])


def test_load_three_codes_give_classes_only_with_levels(root, caplog):
    assert load_with_scores(root, [1, 2, 3, 2, 1]).cohort.task == "regression"
    assert "Levels" in caplog.text
    levels = {"score": {"Levels": {"1": "control", "2": "MCI", "3": "AD"}}}
    (root / "participants.json").write_text(json.dumps(levels))
    assert load_with_scores(root, [1, 2, 3, 2, 1]).cohort.classes == ("1", "2", "3")


def test_load_four_diagnoses_give_four_classes_or_one_contrast(root):
    diagnoses = ["AD", "CN", "MCI", "FTD", "AD"]
    assert load_with_scores(root, diagnoses).cohort.classes == ("CN", "AD", "FTD", "MCI")
    group_data = load_with_scores(root, diagnoses, contrast=("ad", "MCI"))
    assert (group_data.cohort.classes, get_targets(group_data)) == (
        ("MCI", "AD"),
        ["AD", "MCI", "AD"],
    )
    assert sorted(get_exclusion_reasons(group_data)) == ["sub-02_task-rest", "sub-04_task-rest"]
    with pytest.raises(UsageError, match="AD: 2"):
        load_with_scores(root, diagnoses, contrast=("PD", "CN"))


def test_load_target_in_phenotype_directory_is_read(root):
    (root / "phenotype").mkdir()
    (root / "phenotype" / "mmse.tsv").write_text(TABLE.replace("age", "mmse"))
    assert get_targets(load_with_table(root, TABLE, "mmse")) == AGE


def test_load_session_row_overrides_participant_row(tmp_path):
    root = write_description(tmp_path / "input")
    for name in ("sub-01_ses-1", "sub-01_ses-2", "sub-02_ses-1"):
        write_matrix_file(root, f"{name}_task-rest", simulate_run(0)[1])
    (root / "sub-01" / "sub-01_sessions.tsv").write_text("session_id\tage\nses-2\t23\n")
    assert get_targets(load_with_table(root, TABLE, "age")) == [20.5, 23, 31]


def test_load_conflicting_duplicate_ids_raises(root):
    with pytest.raises(InvalidDatasetError, match=r"sub-02 .* '31' .* '32'"):
        load_with_table(root, TABLE + "02\tF\t32\n", "age")


def test_load_single_class_raises_with_count(root):
    with pytest.raises(UnusableDataError, match="patient: 5"):
        load_with_scores(root, ["patient", "Patient", "patient", "patient", "PATIENT"])


def test_load_misspelled_column_raises_with_available_columns(root):
    with pytest.raises(UsageError, match=r"Did you mean age\? The columns are: sex, age"):
        load_with_table(root, TABLE, "agee")


def test_load_target_without_table_raises(root):
    with pytest.raises(MissingInputError, match=r"participants\.tsv"):
        load_cohort(root, target="age")


def test_load_missing_covariate_excludes_scan(root):
    group_data = load_with_table(
        root, TABLE.replace("sub-01\tM", "sub-01\tn/a"), "age", covariates=("Sex",)
    )
    assert [scan.covariates.tolist() for scan in group_data.cohort.scans[:2]] == [[1, 0], [0, 1]]
    assert get_exclusion_reasons(group_data) == {"sub-01_task-rest": "Its sex is missing."}
    with pytest.raises(UsageError, match="is the target"):
        load_with_table(root, TABLE, "age", covariates=("AGE",))


def test_load_covariate_with_integer_codes_is_one_hot_encoded(root):
    rows = "".join(
        f"sub-{name}\t{AGE[n]}\t{1 + n % 3}\n" for n, name in enumerate(PARTICIPANT_LABELS)
    )
    group_data = load_with_table(
        root, f"participant_id\tage\tcoil\n{rows}", "age", covariates=("coil",)
    )
    assert group_data.cohort.scans[1].covariates.tolist() == [0, 1, 0]


def test_load_participant_at_two_sites_merges_groups(tmp_path):
    root = write_description(tmp_path / "input")
    sites = {"1_ses-a": "X", "1_ses-b": "Y", "2_ses-a": "X", "3_ses-a": "y", "4_ses-a": "Z"}
    sites |= {"5_ses-a": "n/a", "6_ses-a": "n/a"}
    rows = ["participant_id\tsession_id\tsite"]
    for seed, (name, site) in enumerate(sites.items()):
        write_matrix_file(root, f"sub-{name}_task-rest", simulate_run(seed)[1])
        rows.append("\t".join([*name.split("_"), site]))
    (root / "sessions.tsv").write_text("\n".join(rows))
    assert load_cohort(root, keep_together="site").cohort.groups.tolist() == [0, 0, 0, 0, 1, 2, 3]
