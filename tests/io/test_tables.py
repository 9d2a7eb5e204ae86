from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_app.errors import InvalidDatasetError
from bids_app.io import tables
from bids_app.io.tables import find_column, parse_numbers, read_table, write_table

TABLE = "participant_id\tage\tsite\nsub-01\t20.5\tSão Paulo\nsub-02\tn/a\tNone\n"
FORMAT_VARIANTS = {
    "clean": TABLE.encode(),
    "byte-order mark": TABLE.encode("utf-8-sig"),
    "UTF-16": TABLE.encode("utf-16"),
    "CRLF": TABLE.replace("\n", "\r\n").encode(),
    "CR": TABLE.replace("\n", "\r").encode(),
    "commas": TABLE.replace("\t", ",").encode(),
    "semicolons and a hint": ("sep=;\n" + TABLE.replace("\t", ";")).encode(),
    "title": ("Our study, wave 1\t\t\n\t\t\n" + TABLE).encode(),
    "empty rows": TABLE.replace("\n", "\n\n\t\t\n").encode(),
    "spaces": TABLE.replace("\t", " \t ").encode(),
    "empty column": TABLE.replace("\n", "\t\n").encode(),
    "other spelling": TABLE.replace("participant_id", "Participant ID").encode(),
    "NA": TABLE.replace("n/a", "NA").encode(),
    "from R": '"","participant_id","age","site"\n"1","sub-01",20.5,"São Paulo"\n'
    '"2","sub-02",NA,"None"\n'.encode(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "participants.tsv"


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_read_table_format_variants_are_equivalent(path, variant):
    path.write_bytes(FORMAT_VARIANTS[variant])
    assert read_table(path, ["participant_id"]).fillna("missing").to_dict("list") == {
        "participant_id": ["sub-01", "sub-02"],
        "age": ["20.5", "missing"],
        "site": ["São Paulo", "None"],
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.encode("cp1252"), "UTF-8"),
        (b"", "no header row"),
        (b"subject\tage\n1\t2\n", "no header row"),
        (b"participant_id,age\nsub-01,20,5\n", "no column name"),
        (b"participant_id\tage\tage\nsub-01\t1\t2\n", "two columns"),
        (b'participant_id\tsite\nsub-01\t"Rome\nsub-02\tOslo\n', "quotation mark"),
    ],
)
def test_read_table_ambiguous_content_raises_with_cause(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(InvalidDatasetError, match=cause):
        read_table(path, ["participant_id"])


def test_read_table_oversized_file_raises(path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_MB", 1e-6)
    path.write_text(TABLE)
    with pytest.raises(InvalidDatasetError, match="limit"):
        read_table(path)


def test_find_column_ignores_case_unless_ambiguous():
    table = pd.DataFrame(columns=["Age", "IQ", "iq"])
    assert [find_column(table, name) for name in ("age", "iq", "Iq")] == ["Age", "iq", None]


def test_parse_numbers_decimal_commas_are_parsed():
    numbers = parse_numbers(pd.Series(["20,5", None, "3", "1,250"]), Path("table"))
    np.testing.assert_array_equal(numbers, [20.5, np.nan, 3, 1.25])


@pytest.mark.parametrize("value", ["89+", "20-25", "1,250", "inf"])
def test_parse_numbers_invalid_value_raises(value):
    with pytest.raises(InvalidDatasetError, match="age"):
        parse_numbers(pd.Series(["20", value], name="age"), Path("table"))


def test_write_table_formula_is_escaped(path):
    write_table(path, pd.DataFrame({"=A1": ["=1+1", "-1"], "score": [-1.5, np.nan]}))
    assert path.read_text() == " =A1\tscore\n =1+1\t-1.5\n-1\tn/a\n"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text('ab"=,;\t<é ', min_size=1).map(str.strip).filter(bool), min_size=1))
def test_write_table_arbitrary_text_round_trips(tmp_path_factory, values):
    path = tmp_path_factory.mktemp("table") / "table.tsv"
    write_table(path, pd.DataFrame({"index": range(len(values)), "name": values}))
    assert read_table(path, ["index"])["name"].tolist() == values
