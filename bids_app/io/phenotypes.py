"""Phenotype tables, joined to scans by participant and session ID as text."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from bids_app.errors import InvalidDatasetError, MissingInputError, UsageError
from bids_app.io.files import read_json
from bids_app.io.tables import find_column, parse_numbers, read_table

ID_PREFIXES = {"participant_id": "sub-", "session_id": "ses-"}
TOP_LEVEL_TABLES = ("participants.tsv", "participants.csv", "sessions.tsv", "sessions.csv")
NUMBER_PATTERN = r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?"
INTERVAL_PATTERN = (  # such as >90, 89+ or 20-25
    rf"[<>≤≥]=?\s*{NUMBER_PATTERN}|{NUMBER_PATTERN}\s*(\+|[-\N{{EN DASH}}]\s*{NUMBER_PATTERN})"
)
FORMATTED_NUMBER_PATTERN = r"\W*\d[\W\d]*"  # such as 1,234.5 or 12%; never inferred to be a class
NEGATIVE_PATTERN = r"[-\N{MINUS SIGN}][0.,]*[1-9]"
MISSING_CODES = ("-999", "-9999")  # as in ABIDE's and ADHD-200's tables
MAX_CODES = 5  # up to this many distinct integers may be class codes
MAX_LISTED_COLUMNS = 40
ColumnKind = Literal["classes", "numbers"]
Tables = list[tuple[Path, pd.DataFrame]]

log = logging.getLogger(__name__)


class PhenotypeCell(NamedTuple):
    """One participant's cell of a column; `session` is None in a table of participants."""

    session: str | None
    text: str
    path: Path


@dataclass(frozen=True)
class PhenotypeColumn:
    """One phenotype as `text`, with one value per scan, and its source file.

    `missing_reasons` explains each value that is missing because the scan's session has no row.
    """

    name: str
    text: pd.Series
    path: Path
    missing_reasons: pd.Series = field(default_factory=lambda: pd.Series(dtype=object))

    def parse_values(self, kind: ColumnKind | None = None) -> pd.Series:
        """Parse the column as numbers or as class labels.

        Parameters
        ----------
        kind : ColumnKind, optional
            `classes` or `numbers`; inferred from the values and the sidecar by default.

        Returns
        -------
        Series
            Floats, or labels with one spelling per class. Missing values, missing-value codes and
            intervals among numbers are NaN.
        """
        text = self._drop_missing()
        if (kind or self._infer_kind(text)) == "classes":
            return _unify_spelling(text).reindex(self.text.index).astype(object)
        numbers = text[~text.str.fullmatch(INTERVAL_PATTERN)].rename(self.name)
        return parse_numbers(numbers, self.path).reindex(self.text.index)

    def has_integer_codes(self) -> bool:
        """Return whether the values are 3 to `MAX_CODES` consecutive integers from 0 or 1."""
        distinct_values = set(self._drop_missing().map(normalize_value))
        count = len(distinct_values)
        return 2 < count <= MAX_CODES and any(
            distinct_values == {normalize_value(str(first + offset)) for offset in range(count)}
            for first in (0, 1)
        )

    def _drop_missing(self) -> pd.Series:
        """Return the text without NaN and, unless other values are negative, `MISSING_CODES`."""
        text = self.text.dropna()
        is_code = text.map(normalize_value).isin(map(normalize_value, MISSING_CODES))
        return text if text[~is_code].str.match(NEGATIVE_PATTERN).any() else text[~is_code]

    def _infer_kind(self, text: pd.Series) -> ColumnKind:
        is_interval = text.str.fullmatch(INTERVAL_PATTERN)
        is_number = text.str.fullmatch(f"{NUMBER_PATTERN}|{FORMATTED_NUMBER_PATTERN}")
        is_number &= ~is_interval
        if not (is_number | is_interval).any():
            return "classes"
        distinct_values = set(text.map(normalize_value))
        if is_number.mean() <= 0.5 and not (is_number.any() and (is_number | is_interval).all()):
            reason = "most of its values are not single numbers"
        elif is_number.all() and len(distinct_values) == 2:
            reason = "it has two values"
        elif distinct_values <= set(map(normalize_value, self._read_levels())):
            reason = "its sidecar lists its Levels"
        else:
            if 2 < len(distinct_values) <= MAX_CODES and text.str.fullmatch(r"\d+").all():
                log.warning(
                    "%s is read as numbers. If its %d values are codes, list them as Levels in %s.",
                    *(self.name, len(distinct_values), self.path.with_suffix(".json").name),
                )
            return "numbers"
        log.warning("%s is read as classes, since %s.", self.name, reason)
        return "classes"

    def _read_levels(self) -> list[str]:
        sidecar = self.path.with_suffix(".json")
        metadata = read_json(sidecar) if sidecar.exists() else {}
        entries = (v for k, v in metadata.items() if k.casefold() == self.name.casefold())
        levels = (entry.get("Levels") or () for entry in entries if isinstance(entry, dict))
        return list(map(str, chain(*levels)))


@dataclass(frozen=True)
class Phenotypes:
    """The phenotype tables of the datasets at `roots`.

    Participant-level `_sessions.tsv` files are read only for `participants`.
    """

    roots: list[Path]
    participants: list[str]

    @property
    def participant_ids(self) -> set[str]:
        """The IDs that occur in a participants or sessions table."""
        return set().union(*(table["participant_id"] for _, table in self._main_tables))

    def find_column(
        self, name: str, scans: pd.DataFrame, include_phenotype_directory: bool = False
    ) -> PhenotypeColumn | None:
        """Return a phenotype for each of `scans`, or None if no table has the column.

        Parameters
        ----------
        name : str
            Column name, matched regardless of case.
        scans : DataFrame
            One row per scan, with `participant_id` and `session_id`.
        include_phenotype_directory : bool, optional
            Whether to search `phenotype/` after the participants and sessions tables.
        """
        tables = _select_tables(self._main_tables, name)
        if include_phenotype_directory and not tables:
            tables = _select_tables(self._instrument_tables, name)
        if not tables:
            return None
        path, table = tables[0]
        text, missing_reasons = self._join_column(tables, name, scans)
        return PhenotypeColumn(str(find_column(table, name)), text, path, missing_reasons)

    def require_column(self, name: str, scans: pd.DataFrame) -> PhenotypeColumn:
        """Like `find_column` on all tables, but raise an error that lists the available columns."""
        if column := self.find_column(name, scans, include_phenotype_directory=True):
            return column
        tables = self._main_tables + self._instrument_tables
        if not tables:
            raise MissingInputError(
                f"There is no participants.tsv in {self.roots[0]} to read {name} from. Add one, "
                "or specify the dataset that contains it with --derivatives."
            )
        names = dict.fromkeys(chain(*(table.columns for _, table in tables)))
        columns = [column for column in names if column not in ID_PREFIXES]
        hint = "".join(f" Did you mean {match}?" for match in get_close_matches(name, columns, 1))
        raise UsageError(
            f"There is no column {name} in {tables[0][0]}, in tables of sessions or in phenotype/."
            f"{hint} The columns are: {', '.join(columns[:MAX_LISTED_COLUMNS])}."
        )

    @cached_property
    def _main_tables(self) -> Tables:
        tables = []
        for root in self.roots:
            for path in (root / name for name in TOP_LEVEL_TABLES):
                if path.exists() or path.is_symlink():
                    tables.append(_read_phenotype_table(path))
            for participant in self.participants:
                if (path := root / participant / f"{participant}_sessions.tsv").exists():
                    tables.append(_read_phenotype_table(path, participant))
        return self._match_participant_ids(tables)

    @cached_property
    def _instrument_tables(self) -> Tables:
        paths = (path for root in self.roots for path in sorted(root.glob("phenotype/[!.]*.tsv")))
        return self._match_participant_ids([_read_phenotype_table(path) for path in paths])

    def _match_participant_ids(self, tables: Tables) -> Tables:
        """Give the participant IDs in `tables` the letter case of their directory names."""
        disk_ids = _index_by_casefold(self.participants)
        for _, table in tables:
            table_ids = table["participant_id"]
            spellings = _match_letter_case(set(table_ids), disk_ids)
            table["participant_id"] = [spellings.get(key, key) for key in table_ids]
        return tables

    def _join_column(
        self, tables: Tables, name: str, scans: pd.DataFrame
    ) -> tuple[pd.Series, pd.Series]:
        """Return each scan's text, and a reason for each scan whose session has no row."""
        rows = _group_rows(tables, name)
        texts, missing_reasons = [], {}
        for index, participant, session in scans[list(ID_PREFIXES)].itertuples():
            scan_rows, label = rows[participant], participant
            session_rows = [row for row in scan_rows if row.session]
            if session_rows and pd.notna(session):
                disk_sessions = {
                    path.name for root in self.roots for path in (root / participant).glob("ses-*/")
                }
                scan_rows = _select_session_rows(scan_rows, session, disk_sessions | {session})
                label = f"{participant} {session}"
                if not scan_rows:
                    listed = ", ".join(sorted({str(row.session) for row in session_rows}))
                    missing_reasons[index] = (
                        f"Its session {session} has no row with {name} in "
                        f"{session_rows[0].path.name}, which lists {listed}."
                    )
            texts.append(_get_unique_value(scan_rows, name, label))
        return pd.Series(texts, scans.index, object), pd.Series(missing_reasons, dtype=object)


def normalize_value(text: str) -> str:
    """Return a canonical form, equal for `M` and `m`, or for `1`, `1.0` and `1,0`."""
    if re.fullmatch(NUMBER_PATTERN, text):
        return repr(float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-")))
    return " ".join(normalize("NFKC", text).casefold().split())


def _unify_spelling(text: pd.Series) -> pd.Series:
    """Replace each value with its most frequent spelling."""
    counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    spellings = {normalize_value(spelling): spelling for spelling in reversed(counts.index)}
    return text.map(normalize_value).map(spellings)


def _read_phenotype_table(path: Path, participant: str | None = None) -> tuple[Path, pd.DataFrame]:
    table = read_table(path, ["session_id" if participant else "participant_id"])
    if participant:
        table["participant_id"] = participant
    for name, prefix in ID_PREFIXES.items():
        if column := find_column(table, name):
            ids = table.pop(column).dropna()
            table[name] = ids.map(lambda text, p=prefix: p + re.sub(f"(?i)^{p}", "", text))
    return path, table.dropna(subset="participant_id")


def _select_tables(tables: Tables, name: str) -> Tables:
    return [(path, table) for path, table in tables if find_column(table, name)]


def _index_by_casefold(ids: Collection[str]) -> dict[str, str]:
    """Return each ID by its case-folded form, except IDs that differ in letter case alone."""
    counts = Counter(key.casefold() for key in ids)
    return {key.casefold(): key for key in ids if counts[key.casefold()] == 1}


def _match_letter_case(table_ids: Collection[str], disk_ids: dict[str, str]) -> dict[str, str]:
    """Map each of `table_ids` to its directory's spelling, unless the table has that one too."""
    matches = {table_id: disk_ids.get(table_id.casefold(), table_id) for table_id in table_ids}
    return {table_id: match for table_id, match in matches.items() if match not in table_ids}


def _group_rows(tables: Tables, name: str) -> defaultdict[str, list[PhenotypeCell]]:
    """Return the cells of the column `name` by participant ID."""
    rows = defaultdict(list)
    for path, table in tables:
        sessions = table.get("session_id", [None] * len(table))
        columns = table["participant_id"], sessions, table[find_column(table, name)]
        for participant, session, text in zip(*columns, strict=True):
            cell = PhenotypeCell(session if pd.notna(session) else None, text, path)
            rows[participant].append(cell)
    return rows


def _select_session_rows(
    rows: list[PhenotypeCell], session: str, disk_sessions: set[str]
) -> list[PhenotypeCell]:
    """Return those of one participant's `rows` that apply to `session`.

    The participant-level row is a baseline, so it applies to one session at most: the only one
    with no row, if no listed session has the baseline's value or could be a misspelling.
    """
    listed = {row.session for row in rows if row.session}
    spellings = _match_letter_case(listed, _index_by_casefold(disk_sessions))
    listed = {spellings.get(key, key) for key in listed}
    if session in listed:
        return [r for r in rows if r.session and spellings.get(r.session, r.session) == session]
    if listed | {session} != disk_sessions:
        return []
    rows = [row for row in rows if pd.notna(row.text)]
    session_values = {normalize_value(row.text) for row in rows if row.session}
    return [
        row for row in rows if not row.session and normalize_value(row.text) not in session_values
    ]


def _get_unique_value(rows: list[PhenotypeCell], name: str, label: str) -> str | float:
    """Return the value that all `rows` with one agree on, or NaN."""
    rows = [row for row in rows if pd.notna(row.text)]
    for row in rows[1:]:
        if normalize_value(row.text) != normalize_value(rows[0].text):
            raise InvalidDatasetError(
                f"{label} has two rows that disagree on {name}: {rows[0].text!r} in "
                f"{rows[0].path} and {row.text!r} in {row.path}. Remove or correct one of them."
            )
    return rows[0].text if rows else np.nan
