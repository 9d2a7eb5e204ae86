"""The findings that open a group report. Each claim is limited to what its test supports."""

from dataclasses import dataclass

import pandas as pd

from bids_app.evaluation.chance import BORDERLINE_P_RANGE
from bids_app.reports._drawing.axes import format_number
from bids_app.reports.differences import describe_differences
from bids_app.reports.glossary import (
    BEBOP_MODEL,
    format_count,
    format_list,
    format_p_value,
    get_model_label,
    get_term_names,
)
from bids_app.reports.report_data import MAIN_METRIC, RECONSTRUCTION, ReportData
from bids_app.statistics.permutations import ALPHA

LOWER_IS_BETTER = ("mae",)
MIN_MODELS_TO_RANK = 3  # the first model and BEBOP are always described separately
METRIC_LABELS = {"auc": "AUC", "mae": "mean absolute error"}
DIRECTION_CAVEAT = (
    "An arrow means that the BOLD signals are consistent with one region driving the other. BOLD "
    "is slow and indirect: a common input or a hemodynamic difference can give the same pattern, "
    "so an arrow is a hypothesis and no proof of cause."
)
PAPER_DIRECTION_CAVEAT = (
    "The paper's network is trained on symmetric labels, so it cannot learn direction: "
    "do not interpret the arrows of this preset as one region driving another."
)


@dataclass(frozen=True)
class Finding:
    """A short claim and the statistics that support it."""

    claim: str
    detail: str


def build_findings(results: ReportData) -> list[Finding]:
    """Summarize the tests of connectivity, the cohort, and the prediction scores.

    Parameters
    ----------
    results : ReportData
        The group analysis.

    Returns
    -------
    list of Finding
        The findings in display order: the tests of connectivity, the cohort, and the models.
    """
    scores, findings = results.get_table("scores"), [_describe_cohort(results)]
    if answer := describe_differences(results):
        findings.insert(0, Finding(*answer))
    if not scores.empty:
        headline_models = [results.main_model, *({BEBOP_MODEL} & set(scores["model"]))]
        findings += [
            describe_prediction(results, model) for model in dict.fromkeys(headline_models)
        ]
        findings += [
            *_describe_best_model(results),
            _describe_confounds(results),
            *_describe_saliency(results),
        ]
    elif not results.get_table("predictions").empty:
        detail = "See predictions.tsv. Too few target values are known to score them."
        findings.append(Finding("Predictions were made.", detail))
    for describe in (_describe_motion, _describe_reconstruction, _describe_arrows, _describe_edges):
        findings += describe(results)
    return findings


def describe_direction_caveat(results: ReportData) -> str:
    """Return the caveat on interpreting direction in BEBOP's maps."""
    return PAPER_DIRECTION_CAVEAT if results.has_paper_maps else DIRECTION_CAVEAT


def _describe_cohort(results: ReportData) -> Finding:
    summary = results.summary
    scans, excluded = results.get_table("scans"), results.get_table("excluded")
    participants = format_count(summary["people"], "participant")
    measure = "SC" if summary["steps"].get("selection", {}).get("is_sc_only") else "FC"
    detail = f"The analysis includes {format_count(summary['scans'], 'scan')} with {measure}"
    detail += f", in the atlas {summary['atlas']}" if summary["atlas"] else ""
    if results.classes and scans["truth"].notna().any():
        sizes = scans.groupby(scans["truth"].astype(str))["participant_id"].nunique()
        groups = format_list([f"{name}: {sizes.get(name, 0):,}" for name in results.classes])
        detail += f"; by {summary['target']}, {groups}"
    if excluded.empty:
        detail += ". No participant was excluded."
    else:
        fully_excluded = sorted(set(excluded["participant_id"]) - set(scans["participant_id"]))
        partly_excluded = sorted(set(excluded["participant_id"]) & set(scans["participant_id"]))
        parts = [
            f"{prefix}{format_count(len(ids), 'participant')} ({format_list(ids, max_items=3)})"
            for prefix, ids in (("", fully_excluded), ("some data of ", partly_excluded))
            if ids
        ]
        detail += f". Excluded: {format_list(parts)}; the reasons are listed below."
    if summary.get("applied"):
        detail += f" The models are those of the analysis {summary['applied']}; none was trained."
    return Finding(
        f"{participants} {'was' if summary['people'] == 1 else 'were'} analyzed.", detail
    )


def describe_prediction(results: ReportData, model: str) -> Finding:
    """Return a model's headline: its adjusted score, against chance and the references."""
    summary, task = results.summary, results.summary["task"]
    if reason := summary["skipped"].get("scores"):
        name, target = get_model_label(model), summary["target"]
        return Finding(f"No claim can be made on whether {name} predicts {target}.", reason)
    metric, comparisons = MAIN_METRIC[task], {}
    score = _format_estimate(results.select_row("scores", model=model, metric=metric))
    if task == "regression":  # the permutation test uses r
        correlation = results.select_row("scores", model=model, metric="r")
        score += f" and its r is {_format_estimate(correlation)}"
    detail = (
        f"In held-out participants, its {METRIC_LABELS[metric]} is {score}; "
        f"against chance, {format_p_value(results.get_chance_p_value(model))}."
    )
    if reason := summary["skipped"].get("permutation test"):
        detail += f" {reason}"
    for reference in summary["references"]:
        test = results.select_row(
            "comparisons", task=task, model=model, against=reference, metric=metric
        )
        reference_score = results.select_row("scores", model=reference, metric=metric)
        if test is not None and reference_score is not None:
            comparison, name = _format_comparison(test, metric), get_model_label(reference)
            value = f"{METRIC_LABELS[metric]} {format_number(reference_score['mean'])}"
            detail += f" It is {comparison} {name} ({value}; {_format_p(test)})."
            comparisons[name] = comparison
    if (repeat_count := summary["steps"].get("prediction", {}).get("repeats", 1)) > 1:
        detail += f" These estimates pool {repeat_count} repeats of the cross-validation."
    if terms := _get_adjusted_terms(results):
        detail += f" Scores and tests are adjusted for {format_list(terms)}."
    claim = _format_claim(results, model, comparisons)
    if _count_unknown_motion(results) == summary["scans"]:
        claim += " Head motion is unknown."
    return Finding(claim, detail)


def _format_claim(results: ReportData, model: str, comparisons: dict[str, str]) -> str:
    name, target = get_model_label(model, capitalize=True), results.summary["target"]
    test = results.get_chance_test(model)
    if test is None or pd.isna(test["p"]):
        return f"{name} was scored on {target}, but not tested against chance."
    low, high = BORDERLINE_P_RANGE
    if test["p"] >= high and test["ci_low"] > 0:
        return f"{name} scores above chance on {target}, but the permutation test is inconclusive."
    if test["p"] >= high or test["difference"] <= 0:
        return f"{name} predicts {target} no better than chance."
    if test["p"] > low:
        return f"The evidence that {get_model_label(model)} predicts {target} is borderline."
    if not_outperformed := [
        reference for reference, comparison in comparisons.items() if comparison != "better than"
    ]:
        references = format_list(not_outperformed, "or")
        return f"{name} predicts {target} better than chance, but no better than {references}."
    references = (
        " and the references" if comparisons and results.get_model_role(model) == "model" else ""
    )
    return f"{name} predicts {target} better than chance{references}."


def _describe_best_model(results: ReportData) -> list[Finding]:
    metric = MAIN_METRIC[results.summary["task"]]
    scores = results.select_rows("scores", metric=metric).dropna(subset="mean")
    scores = scores[scores["model"].isin(results.summary["models"])]
    if len(scores) < MIN_MODELS_TO_RANK:
        return []
    best = scores.sort_values("mean", ascending=metric in LOWER_IS_BETTER).iloc[0]
    detail = (
        f"Its {METRIC_LABELS[metric]} is {_format_estimate(best)}. The best of several scores is "
        "inflated by selection bias."
    )
    if (test := results.get_chance_test(best["model"])) is not None:
        detail += f" Against chance, {_format_p(test)}."
    return [
        Finding(f"Of {len(scores)} models, {get_model_label(best['model'])} scored best.", detail)
    ]


def _describe_confounds(results: ReportData) -> Finding:
    target, checked = results.summary["target"], results.summary["confounds"]
    metric = MAIN_METRIC[results.summary["task"]]
    sentences = [
        f"From {get_model_label(name)}, the {METRIC_LABELS[metric]} is "
        f"{_format_estimate(results.select_row('scores', model=name, metric=metric))}; "
        f"{format_p_value(results.get_chance_p_value(name))}."
        for name in checked
    ]
    unchecked = [
        get_model_label(name) for name in ("site-only", "motion-only") if name not in checked
    ]
    if unchecked:
        reason = (
            "saved models were applied" if results.summary["applied"] else "unknown or constant"
        )
        sentences.append(f"Not checked ({reason}): {format_list(unchecked)}.")
    tested = [name for name in checked if pd.notna(results.get_chance_p_value(name))]
    if associated := [name for name in tested if results.beats_chance(name)]:
        names = [_get_confound_name(results, name) for name in associated]
        claim = f"Warning: {target} is confounded with {format_list(names)}."
        sentences.append(
            "The models' scores above are adjusted for this, as far as it was measured."
            if results.summary["steps"].get("score_adjustment", {}).get("confounds")
            or (associated == ["covariates-only"] and _get_adjusted_terms(results))
            else "A model may owe some of its score to this, and not to the brain."
        )
    elif tested:
        names = list(map(get_model_label, tested))
        claim = f"Prediction from {format_list(names, 'or from')} is no better than chance."
    else:
        claim = "No confound was tested against chance."
    return Finding(claim, " ".join(sentences))


def _get_confound_name(results: ReportData, model: str) -> str:
    """Return the name of a confound model's confound; a site column keeps its name."""
    column = results.summary["steps"].get("score_adjustment", {}).get("site_column")
    if model == "site-only" and column and column.casefold() != "site":
        return f"{column} (the site)"
    return get_model_label(model).removesuffix(" alone")


def _get_adjusted_terms(results: ReportData) -> list[str]:
    step = results.summary["steps"].get("score_adjustment", {})
    return get_term_names(step.get("confounds", []), step.get("covariates", []))


def _count_unknown_motion(results: ReportData) -> int:
    scans = results.get_table("scans")
    return int(scans["mean_fd"].isna().sum()) if "mean_fd" in scans else 0


def _describe_motion(results: ReportData) -> list[Finding]:
    if not (unknown_count := _count_unknown_motion(results)):
        return []
    scan_count = results.summary["scans"]
    extent = f" for {unknown_count:,} of {scan_count:,} scans" * (unknown_count < scan_count)
    detail = (
        "These scans were neither screened nor adjusted for motion, which changes FC and can "
        "differ between groups. A column mean_fd in participants.tsv supplies it."
    )
    return [Finding(f"Head motion is unknown{extent}.", detail)]


def _describe_saliency(results: ReportData) -> list[Finding]:
    """List the regions with significant saliency, if there are any."""
    if not (regions := results.significant_regions):
        return []
    detail = (
        f"They are {format_list(regions, max_items=10)}. Their held-out contributions are "
        f"associated with {results.summary['target']} at a family-wise p below {ALPHA}."
    )
    return [Finding(f"Saliency is significant in {format_count(len(regions), 'region')}.", detail)]


def _format_p(test: pd.Series) -> str:
    """Format a comparison's p-value, and the corrected one where it differs."""
    raw, corrected = format_p_value(test["p"]), format_p_value(test.get("p_fwe", test["p"]))
    return raw if raw == corrected else f"{raw}, corrected {corrected}"


def _describe_reconstruction(results: ReportData) -> list[Finding]:
    if results.get_table(RECONSTRUCTION).empty:
        return []
    model = results.get_primary_model(RECONSTRUCTION)
    r, demeaned_r, avgrank = (
        results.select_row(RECONSTRUCTION, model=model, metric=metric)
        for metric in ("r", "demeaned_r", "avgrank")
    )
    mean_sc = results.select_row(RECONSTRUCTION, model="mean-sc", metric="r")
    detail = f"Predicted and measured SC correlate at r = {_format_estimate(r)}"
    if mean_sc is not None:
        detail += f"; the mean SC, which ignores FC, reaches {format_number(mean_sc['mean'])}"
    detail += f". With that mean removed, r = {_format_estimate(demeaned_r)}"
    for reference in results.summary["references"]:
        keys = {"model": model, "against": reference, "metric": "demeaned_r"}
        test = results.select_row("comparisons", task=RECONSTRUCTION, **keys)
        if test is not None and reference != "mean-sc":
            comparison = _format_comparison(test, "demeaned_r")
            detail += f", which is {comparison} {get_model_label(reference)} ({_format_p(test)})"
    # Subtracting the training mean from both sides inflates r, even for a constant prediction.
    rank = results.select_row("comparisons", task=RECONSTRUCTION, model=model, against="chance")
    is_individual = all(test is not None and test["ci_low"] > 0 for test in (demeaned_r, rank))
    verb = "recovers some of" if is_individual else "was not shown to recover"
    claim = f"From FC, {get_model_label(model)} {verb} the individual variation in SC."
    average_rank = _format_estimate(avgrank)
    return [Finding(claim, f"{detail}. Its average rank is {average_rank}, where chance is 0.5.")]


def describe_arrow_test(results: ReportData) -> str:
    """Return a sentence on how many arrows passed the test against surrogates, if it is present."""
    if (step := results.summary["steps"].get("bebop_directions")) is None:
        return ""
    if step["skip_reason"]:
        return f"BEBOP's arrows were not tested. {step['skip_reason']}"
    region_count, network_count = (
        len(results.select_arrows(table)) for table in ("directions", "network_directions")
    )
    if not region_count + network_count:
        return "No arrow passes the test against surrogates: no direction is established."
    claim = f"{format_count(region_count, 'arrow')} between regions"
    if step["network_pairs"]:
        claim += f" and {network_count} between networks"
    verb = "passes" if region_count == 1 and not step["network_pairs"] else "pass"
    return f"{claim} {verb} the test against surrogates, family-wise."


def _describe_arrows(results: ReportData) -> list[Finding]:
    if not (claim := describe_arrow_test(results)):
        return []
    pair_count = results.summary["steps"]["bebop_directions"]["connected_pairs"]
    detail = (
        f"BEBOP pooled all participants, and found {format_count(pair_count, 'connected pair')} "
        "of regions. Surrogates keep each run's correlations and lags, but have no direction."
    )
    return [Finding(claim, detail)]


def _describe_edges(results: ReportData) -> list[Finding]:
    edges = results.get_table("edges")
    if edges.empty:
        maps = Finding(
            "BEBOP estimated a directed map for each run.", describe_direction_caveat(results)
        )
        return [maps] if "bebop_maps" in results.summary["steps"] else []
    significant, selected = (edges["p"] < ALPHA).sum(), format_count(len(edges), "selected edge")
    if edges["p"].isna().all():
        claim = f"BEBOP's {selected} were not tested."
    else:
        verb = "are" if significant > 1 else "is"
        claim = f"{significant or 'None'} of BEBOP's {selected} {verb} significant, family-wise."
    return [Finding(claim, describe_direction_caveat(results))]


def _format_comparison(test: pd.Series, metric: str) -> str:
    if not test.get("p_fwe", test["p"]) < ALPHA:
        return "not distinguishable from"
    is_better = (test["difference"] < 0) == (metric in LOWER_IS_BETTER)
    return "better than" if is_better else "worse than"


def _format_estimate(score: pd.Series | None) -> str:
    if score is None:
        return "n/a"
    mean, low, high = (format_number(score[column]) for column in ("mean", "ci_low", "ci_high"))
    return f"{mean} (95% CI {low} to {high})"
