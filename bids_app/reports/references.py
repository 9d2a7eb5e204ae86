"""The bibliography of the methods text, from `boilerplate/references.bib`."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

BOILERPLATE_DIRECTORY = files("bids_app.boilerplate")


@dataclass(frozen=True)
class Reference:
    """A BibTeX entry, and its fields as plain text."""

    bibtex: str
    fields: dict[str, str]

    @property
    def short_citation(self) -> str:
        """The author-year citation, such as `Power et al., 2012`."""
        names = [author.split(",")[0] for author in self.fields["author"].split(" and ")]
        is_abbreviated = len(names) > 2 or "others" in names
        authors = f"{names[0]} et al." if is_abbreviated else " and ".join(names)
        return f"{authors}, {self.fields['year']}"

    @property
    def full_citation(self) -> str:
        """The bibliography entry: authors, year, title, venue and DOI."""
        fields = self.fields
        authors = fields["author"].replace(" and others", " et al.").replace(" and ", ", ")
        venue_parts = (fields.get(name) for name in ("journal", "booktitle", "volume", "pages"))
        doi = f" doi:{fields['doi']}" if "doi" in fields else ""
        venue = ", ".join(filter(None, venue_parts))
        return f"{authors} ({fields['year']}). {fields['title'].rstrip('.')}. {venue}.{doi}"


@cache
def load_references() -> dict[str, Reference]:
    """Return the references by citation key. Each BibTeX field must be on one line."""
    source = (BOILERPLATE_DIRECTORY / "references.bib").read_text(encoding="utf-8")
    entries = re.finditer(r"^@\w+\{(\w+),$.*?^\}$", source, re.MULTILINE | re.DOTALL)
    return {entry[1]: Reference(entry[0], _parse_fields(entry[0])) for entry in entries}


def _parse_fields(entry: str) -> dict[str, str]:
    fields = re.findall(r"^\s+(\w+) = \{(.*)\},?$", entry, re.MULTILINE)
    return {
        name: re.sub(r"[{}\\]", "", value).replace("--", "\N{EN DASH}") for name, value in fields
    }
