"""The methods text: the steps that ran, with their versions, settings and references."""

import html
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bids_app import __version__
from bids_app.errors import ConnectomapError
from bids_app.io.files import read_json, write_json, write_text
from bids_app.io.records import ProvenanceRecord, iterate_record_paths, read_record
from bids_app.reports.references import Reference, load_references
from bids_app.reports.step_descriptions import describe_steps, merge_descriptions

VariantCounts = Mapping[str, int]  # scan count of each processing variant, keyed by its JSON

CITATION_STEM = "logs/CITATION"
VARIANT_CACHE_PATH = "logs/.methods.json"
EMPTY_TEXT = "No scan has completed processing."
HEADINGS = {
    "software": ("Preprocessing", "scan"),
    "anat": ("Anatomical data", "T1w image"),
    "func": ("Functional data", "run"),
    "dwi": ("Diffusion data", "scan"),
}
GROUP_HEADINGS = {  # by the first word of a step's name
    **dict.fromkeys(
        ["analysis", "selection", "cohort", "balance", "application"], "Group analysis"
    ),
    "graph": "Graph measures",
    "inference": "Statistical tests",
    "bebop": "Directed maps",
    "models": "Models",
}
CITATION_PATTERN = re.compile(r"\[(@\w+(?:; @\w+)*)\]")  # @ and [ are escaped in user-supplied text


@dataclass(frozen=True)
class Paragraph:
    """A Markdown paragraph with pandoc citations, such as `[@power2012]`."""

    heading: str
    markdown: str

    @property
    def plain_text(self) -> str:
        """The text with no markup, citing by author and year."""

        def format_citations(match: re.Match[str]) -> str:
            references = _find_references(match[0])
            return f"({'; '.join(reference.short_citation for reference in references)})"

        text = CITATION_PATTERN.sub(format_citations, self.markdown)
        return html.unescape(re.sub(r"\\(.)", r"\1", text))


@dataclass(frozen=True)
class MethodsText:
    """A methods section."""

    paragraphs: list[Paragraph]

    @property
    def markdown(self) -> str:
        """The section as pandoc Markdown."""
        return "\n".join(f"**{item.heading}.** {item.markdown}\n" for item in self.paragraphs)

    @property
    def references(self) -> list[Reference]:
        """The cited references, sorted by first author."""
        unique = {reference.bibtex: reference for reference in _find_references(self.markdown)}
        return sorted(unique.values(), key=lambda reference: reference.short_citation.lower())

    @property
    def bibtex(self) -> str:
        """The BibTeX entries of the cited references."""
        return "\n".join(f"{reference.bibtex}\n" for reference in self.references)

    def render_files(self, stem: Path) -> dict[Path, str]:
        """Return the content of `<stem>.md` and `<stem>.bib`."""
        return {
            stem.with_suffix(".md"): self.markdown or f"{EMPTY_TEXT}\n",
            stem.with_suffix(".bib"): self.bibtex or f"% {EMPTY_TEXT}\n",
        }


def count_processing_variants(records: Iterable[ProvenanceRecord]) -> VariantCounts:
    """Count the scans that were processed identically."""
    return Counter(map(_serialize_variant, records))


def describe_scans(variant_counts: VariantCounts) -> MethodsText:
    """Describe the processing of the scans that have results."""
    texts: dict[str, Counter[tuple[str, ...]]] = {part: Counter() for part in HEADINGS}
    for variant in filter(None, variant_counts):
        stage, steps, context = json.loads(variant)
        for part, part_steps in (("software", {"preprocessing": {}}), (stage, steps)):
            texts[part][describe_steps(part_steps, **context)] += variant_counts[variant]
    merged = {
        heading: merge_descriptions(texts[part], unit) for part, (heading, unit) in HEADINGS.items()
    }
    return MethodsText([Paragraph(heading, text) for heading, text in merged.items() if text])


def describe_analysis(summary: Mapping[str, Any], variant_counts: VariantCounts) -> MethodsText:
    """Describe a group analysis, preceded by the processing of its scans.

    Parameters
    ----------
    summary : mapping
        Content of `analysis.json`.
    variant_counts : mapping of str to int
        Result of `count_processing_variants` for the analyzed scans.

    Returns
    -------
    MethodsText
        One paragraph for each stage and each part of the analysis.
    """
    steps = summary["steps"]
    experiments = [steps[name] for name in ("prediction", "reconstruction") if name in steps]
    models = [
        name
        for experiment in experiments
        for name in experiment["models"] + experiment["references"]
    ]
    context = {name: summary[name] for name in ("settings", "software", "task")}
    context["atlases"] = [summary["atlas"]] if summary["atlas"] else []
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    model_step = {"models": {"names": models, "tuned": "tuning.tsv" in summary["files"]}}
    for key in ("modalities", "is_log_euclidean"):  # absent from analyses of 0.2.1 and earlier
        model_step["models"][key] = experiments[0].get(key) if experiments else None
    for name, values in ({"analysis": {}} | steps | model_step).items():
        parts[GROUP_HEADINGS.get(name.split("_")[0], "Prediction")][name] = values
    texts = {name: dict.fromkeys(describe_steps(part, **context)) for name, part in parts.items()}
    group_paragraphs = [
        Paragraph(heading, " ".join(text)) for heading, text in texts.items() if text
    ]
    return MethodsText(describe_scans(variant_counts).paragraphs + group_paragraphs)


def write_citation(root: Path) -> None:
    """Write `logs/CITATION.md` and `.bib` for all participants in an output directory.

    Concurrent jobs need no lock. A job that writes a file validates it again against the current
    records, unless another job has since overwritten it and so taken over the validation.

    Parameters
    ----------
    root : Path
        Output directory of the BIDS App.
    """
    written: dict[Path, str] = {}
    while True:
        expected = describe_scans(_count_directory_variants(root)).render_files(
            root / CITATION_STEM
        )
        actual = {path: path.read_text("utf-8") if path.exists() else "" for path in expected}
        checked_paths = [path for path, text in actual.items() if written.get(path, text) == text]
        stale = {path: expected[path] for path in checked_paths if actual[path] != expected[path]}
        if not stale:
            return
        for path, text in stale.items():
            write_text(path, text)
        written |= stale


def _serialize_variant(record: ProvenanceRecord) -> str:
    """Serialize what the text needs of a record. Identically processed scans give equal JSON."""
    context: dict[str, Any] = {"settings": record.settings, "software": record.software}
    method = record.settings, record.algorithm_versions
    matching = (
        other for other in record.results if (other.settings, other.algorithm_versions) == method
    )
    context["atlases"] = sorted(atlas for other in matching for atlas in other.atlases)
    variant = [record.stage, record.result.steps, context]
    return json.dumps(variant) if record.status == "done" else ""


def _count_directory_variants(root: Path) -> VariantCounts:
    """Count the processing variants under `root`, reading only records that are not cached."""
    cached: dict[str, list[str]] = {}
    with suppress(ConnectomapError):
        cached = read_json(root / VARIANT_CACHE_PATH)
    variant_by_stamp = {stamp: variant for variant, stamps in cached.items() for stamp in stamps}
    stamps_by_variant = defaultdict(list)
    for path in iterate_record_paths(root):
        with suppress(ConnectomapError, FileNotFoundError):  # skip unreadable or deleted records
            stat = path.stat()
            stamp = f"{__version__} {path.name} {stat.st_mtime_ns} {stat.st_size} {stat.st_ino}"
            if (variant := variant_by_stamp.get(stamp)) is None:
                variant = _serialize_variant(read_record(path))
            stamps_by_variant[variant].append(stamp)
    if stamps_by_variant != cached:
        write_json(root / VARIANT_CACHE_PATH, stamps_by_variant)
    return {variant: len(stamps) for variant, stamps in stamps_by_variant.items()}


def _find_references(markdown: str) -> list[Reference]:
    keys = (
        key for group in CITATION_PATTERN.findall(markdown) for key in re.findall(r"\w+", group)
    )
    return [load_references()[key] for key in keys]
