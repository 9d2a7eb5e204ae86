"""The tests of edges, networks and graph measures, as a finding and as tables."""

from typing import Any

import pandas as pd

from bids_app.evaluation.chance import BORDERLINE_P_RANGE
from bids_app.reports._drawing.axes import format_number
from bids_app.reports.glossary import (
    MEASURE_LABELS,
    format_list,
    format_p_value,
    get_family_label,
    get_term_names,
)
from bids_app.reports.report_data import ReportData
from bids_app.reports.tables import Table, build_results_table
from bids_app.statistics.permutations import ALPHA

TABLE_TITLES = {
    "edges": "Significant edges",
    "networks": "Significant network pairs",
    "graph": "Significant graph measures and coupling",
}
LISTED_COLUMNS = [
    *("measure", "region_a", "region_b", "network_a", "network_b", "metric", "region", "class"),
    *("interaction_class", "estimate", "effect_size", "effect_size_low", "effect_size_high"),
    *("t", "f", "p_fwe", "p_nbs"),
]
MAX_LISTED_TESTS = 200
SUMMARY_NOTE = (
    "p is the smallest p-value of a family, corrected within it by the maximum statistic (p_fwe) "
    "or the network-based statistic (p_nbs). The study-wide p is also corrected for the number of "
    "rows. The detectable effect is the median effect size that had 80% power."
)


def describe_differences(results: ReportData) -> tuple[str, str] | None:
    """Return the claim and the details that answer the study's question, if it was asked."""
    summary = results.summary
    if (step := summary["steps"].get("inference")) is None:
        reason = summary["skipped"].get("statistics")
        return (f"The effect of {summary['target']} cannot be tested.", reason) if reason else None
    families, statement = results.get_table("statistics/summary"), _state_hypothesis(step)
    p_study = families["p_study"].min()
    if pd.isna(p_study):
        claim = f"Whether {statement} was not tested family-wise."
        counts = _format_counts(families, "fdr_count") or "nothing"
        reason = summary["skipped"].get("family-wise correction", "--permutations is 0.")
        sentences = [reason, f"At a false discovery rate of 5% in each family: {counts}."]
    elif families["p"].min() > ALPHA:
        claim = f"Nothing is significant: it was not shown that {statement}."
        tested = _format_counts(families.query("test == 't'"), "feature_count")
        sentences = [f"None of the {tested} passes its family-wise correction."]
    else:
        is_decisive = p_study <= ALPHA
        if is_decisive:
            claim = f"{statement[0].upper()}{statement[1:]}."
        elif p_study < BORDERLINE_P_RANGE[1]:
            claim = f"The evidence that {statement} is borderline."
        else:
            claim = f"Nothing is significant study-wide: it was not shown that {statement}."
        sentences = [
            f"Significant within their family of tests: {_format_significant(families)}.",
            f"Corrected over all {step['correction_count']} family-wise tests, "
            f"{format_p_value(p_study)}{'' if is_decisive else ', which is not significant'}.",
            _describe_strongest_edge(results) if is_decisive else "",
        ]
        if step["correction_count"] > ALPHA * (summary["settings"]["permutations"] + 1):
            sentences.append("That correction can only pass with more --permutations.")
    if not p_study <= ALPHA:
        sentences.append(_describe_power(families, step))
    if step["within_participants"]:
        count = families["participant_count"].max()
        sentences.append(f"{count:,} participants with repeated scans contribute to the tests.")
    if terms := get_term_names(step["confounds"], step["covariates"]):
        sentences.append(f"The tests are adjusted for {format_list(terms)}.")
    return claim, " ".join(filter(None, sentences))


def build_difference_tables(results: ReportData) -> list[Table]:
    """Return the table of families, and those of the significant tests."""
    tables = build_results_table(
        "Families of tests", results.get_table("statistics/summary"), SUMMARY_NOTE
    )
    for name, title in TABLE_TITLES.items():
        if len(tests := select_significant_tests(results, name)):
            step = results.summary["steps"]["inference"]
            note = (
                f"{min(len(tests), MAX_LISTED_TESTS):,} of {len(tests):,} tests with a family-wise "
                f"p of at most {ALPHA}; statistics/{name}.tsv has all tests. "
                f"{describe_sign(results)} Selection by significance inflates effect sizes."
            )
            listed = tests.head(MAX_LISTED_TESTS).filter(LISTED_COLUMNS)
            if max(len(step["classes"]), len(step["interaction_classes"])) <= 2:  # one contrast
                listed = listed.drop(columns=["class", "interaction_class"])
            if name == "graph":
                listed = listed.assign(region=listed["region"].fillna("whole brain"))
            tables += build_results_table(title, listed, note)
    return tables


def select_significant_tests(results: ReportData, name: str) -> pd.DataFrame:
    """Return the rows of `statistics/<name>.tsv` with `p_fwe` or `p_nbs` <= 0.05, by their p."""
    table = results.get_table(f"statistics/{name}")
    if table.empty:
        return table
    return table[table.filter(["p_fwe", "p_nbs"]).min(axis=1) <= ALPHA].sort_values("p")


def describe_sign(results: ReportData) -> str:
    """Return a sentence on what a positive effect means."""
    step = results.summary["steps"]["inference"]
    classes, groups = step["classes"], step["interaction_classes"]
    effect = f"the slope on {step['target']}"
    if classes:
        effect = f"{classes[1] if len(classes) == 2 else 'each class'} minus {classes[0]}"
    if groups:
        group = groups[1] if len(groups) == 2 else "each group"
        return f"An effect is {effect} in {group}, minus the same in {groups[0]}."
    if step["interaction"]:
        return f"An effect is the slope of ({effect}) on {step['interaction']}."
    return f"An effect is {effect}."


def get_effect_size_name(step: dict[str, Any]) -> str:
    """Return the name of the t-tests' effect size, from the step `inference`."""
    is_categorical = step["classes"] and (step["interaction_classes"] or not step["interaction"])
    return "Cohen's d" if is_categorical else "partial r"


def _state_hypothesis(step: dict[str, Any]) -> str:
    classes, target = step["classes"], step["target"]
    if step["within_participants"]:
        interval = f"from {classes[0]} to {classes[1]}" if len(classes) == 2 else f"with {target}"
        if step["interaction"]:
            return f"the change in connectivity {interval} depends on {step['interaction']}"
        return f"connectivity changes {interval}"
    if classes:
        return f"connectivity differs by {target} ({format_list(classes[::-1], 'versus', 4)})"
    return f"connectivity is associated with {target}"


def _get_family_label(family: Any) -> str:
    return get_family_label(f"{family.measure} {family.family}")


def _format_counts(families: pd.DataFrame, column: str) -> str:
    rows = families[families[column] > 0].drop_duplicates(["measure", "family"])
    return format_list(
        [f"{getattr(row, column):,} {_get_family_label(row)}" for row in rows.itertuples()]
    )


def _format_significant(families: pd.DataFrame) -> str:
    return "; ".join(
        f"{int(row.significant_count):,} of {row.feature_count:,} {_get_family_label(row)}"
        + " by the network-based statistic" * (row.correction == "p_nbs")
        + " (F-test)" * (row.test == "F")
        for row in families.query("significant_count > 0").itertuples()
    )


def _describe_strongest_edge(results: ReportData) -> str:
    edges = select_significant_tests(results, "edges")
    if edges.empty or (edges := edges.query("test == 't'")).empty:
        return ""
    edge, step = edges.iloc[0], results.summary["steps"]["inference"]
    size, low, high = (format_number(edge[f"effect_size{end}"]) for end in ("", "_low", "_high"))
    contrast = f" in {edge['class']}" if len(step["classes"]) > 2 else ""
    return (
        f"The strongest edge is {MEASURE_LABELS[edge['measure']]} between {edge['region_a']} and "
        f"{edge['region_b']}{contrast}: {get_effect_size_name(step)} = {size} (95% CI {low} to "
        f"{high}). {describe_sign(results)}"
    )


def _describe_power(families: pd.DataFrame, step: dict[str, Any]) -> str:
    rows = families.query("family in ('edges', 'networks')").dropna(subset="detectable_effect")
    effects = [
        f"{row.detectable_effect:.2f} in {_get_family_label(row)}" for row in rows.itertuples()
    ]
    if not effects:
        return ""
    level = "after" if families["p"].notna().any() else "without"
    return (
        f"The study had 80% power, {level} family-wise correction, to find a "
        f"{get_effect_size_name(step)} of {format_list(effects)}. Smaller effects may exist."
    )
