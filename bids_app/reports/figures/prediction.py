"""Figures of held-out predictions and of learning curves."""

import numpy as np
import pandas as pd

from bids_app.models.scans import compute_inverse_counts
from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import (
    build_category_axis,
    build_linear_axis,
    build_row_axis,
    format_number,
)
from bids_app.reports._drawing.chart import Chart, add_legend
from bids_app.reports._drawing.colors import (
    BLUE,
    ORANGE,
    SEQUENTIAL,
    TEXT_COLOR,
    ColorScale,
    assign_colors,
)
from bids_app.reports._drawing.svg import Drawing
from bids_app.reports.glossary import BEBOP_MODEL
from bids_app.reports.page import Figure
from bids_app.reports.report_data import ReportData

FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)
HEIGHT = 340
LOSS_COLORS = {"training_loss": BLUE, "validation_loss": ORANGE}


def plot_classification(results: ReportData) -> Figure | None:
    """Plot ROC curves, the confusion matrix and the calibration curve."""
    if not results.classes or not _is_scored(results):
        return None
    main_model = results.main_model
    charts = [
        _draw_roc(results),
        _draw_confusion_matrix(
            _select_scored_predictions(results, main_model), results.classes, main_model
        ),
    ]
    caption = (
        "Each ROC curve is the mean of the folds' curves, so its area is the AUC above. The "
        "confusion matrix counts the scans of the first repeat, and is shaded by their fraction "
        "of each true class."
    )
    if not results.get_table("calibration").empty:
        charts.append(_draw_calibration(results))
        caption += " Calibrated probabilities lie on the diagonal; dot size shows the sample size."
    return Figure(svg.stack_horizontally(*charts), caption)


def plot_regression(results: ReportData) -> Figure | None:
    """Plot predicted against true target values."""
    if results.classes or not _is_scored(results):
        return None
    target, charts = results.summary["target"], []
    predictions = {
        model: _select_scored_predictions(results, model) for model in _get_featured_models(results)
    }
    predictions = {
        model: rows.assign(truth=rows.get("adjusted_truth", rows["truth"]))
        for model, rows in predictions.items()
    }
    extent = [rows[["truth", "prediction"]] for rows in predictions.values()]
    for model, rows in predictions.items():
        x_axis, y_axis = (
            build_linear_axis(f"{prefix} {target}", *extent) for prefix in ("True", "Predicted")
        )
        chart = Chart(x_axis, y_axis, height=HEIGHT + 20, title=model)
        chart.add_reference_line([y_axis.low, y_axis.high], [y_axis.low, y_axis.high])
        rows = rows[rows["repeat"] == rows["repeat"].min()]
        chart.add_points(
            rows["truth"], rows["prediction"], tooltips=rows["participant_id"].tolist()
        )
        charts.append(chart.render())
    return Figure(
        svg.stack_horizontally(*charts),
        "Each dot is a scan of the first repeat, predicted with its participant held out. "
        "Perfect predictions lie on the diagonal. If the scores are adjusted, so are the "
        "true values.",
    )


def plot_learning_curves(results: ReportData) -> Figure | None:
    """Plot training and validation loss for each model that is trained in epochs."""
    curves, charts = results.get_table("curves"), []
    if curves.empty:
        return None
    first_repeat = curves[curves["repeat"].fillna(0) == curves["repeat"].fillna(0).min()]
    for model, rows in first_repeat.groupby("model", sort=False):
        x_axis = build_linear_axis("Epoch", rows["epoch"], pad=0, ticks=4)
        chart = Chart(
            x_axis,
            build_linear_axis("Loss", rows[list(LOSS_COLORS)], ticks=5),
            356,
            220,
            str(model),
        )
        for _, fold in rows.groupby("fold", dropna=False):
            for loss, color in LOSS_COLORS.items():
                chart.add_line(fold["epoch"], fold[loss], color, 1.2, stroke_opacity=0.7)
        charts.append(chart.render())
    return Figure(
        add_legend(svg.arrange_in_grid(charts), {"Training": BLUE, "Validation": ORANGE}, 50),
        "One line per fold of the first repeat. The validation set is split from the training set, "
        "never from the test fold. The weights of the best epoch are restored.",
    )


def compute_mean_roc(predictions: pd.DataFrame, positive_class: str) -> np.ndarray:
    """Return the fold-averaged true positive rate at each of `FALSE_POSITIVE_RATES`.

    Scans are weighted as in the scores, so that several sessions count as one participant.
    """
    from sklearn.metrics import roc_curve

    if "weight" not in predictions:  # written by 0.2.1 or earlier
        sessions = predictions.groupby(["repeat", "participant_id"], dropna=False).ngroup()
        predictions = predictions.assign(weight=compute_inverse_counts(sessions.to_numpy()))
    curves = []
    for _, fold in predictions[predictions["weight"] > 0].groupby(["repeat", "fold"], dropna=False):
        if (is_positive := fold["truth"] == positive_class).nunique() == 2:
            weights = fold["weight"]
            fpr, tpr, _ = roc_curve(
                is_positive, fold[f"probability_{positive_class}"], sample_weight=weights
            )
            curves.append(np.interp(FALSE_POSITIVE_RATES, fpr, tpr))
    return np.mean(curves, axis=0) if curves else np.full(len(FALSE_POSITIVE_RATES), np.nan)


def _is_scored(results: ReportData) -> bool:
    return not results.get_table("scores").empty and "scores" not in results.summary["skipped"]


def _select_scored_predictions(results: ReportData, model: str) -> pd.DataFrame:
    """Return the scored rows. For saved models, these are new participants of known classes."""
    table = results.get_table("predictions").dropna(subset="truth")
    if results.summary["applied"]:
        table = table[table["fold"].isna()]
    if results.classes:
        table = table[table["truth"].isin(results.classes)]
    return table[table["model"] == model].fillna({"repeat": 0})


def _get_featured_models(results: ReportData) -> list[str]:
    """Return the main model, and the tangent ridge and BEBOP if they have predictions."""
    scored = set(results.get_table("predictions")["model"])
    candidates = dict.fromkeys([results.main_model, "tangent-ridge", BEBOP_MODEL])
    return [model for model in candidates if model in scored]


def _draw_roc(results: ReportData) -> Drawing:
    """Draw one curve per model for two classes, or else one per class of the main model."""
    main_model, positive_class = results.main_model, results.classes[-1]
    if len(results.classes) == 2:
        title, curves = f"ROC for {positive_class}", {}
        for model in _get_featured_models(results):
            score = results.select_row("scores", model=model, metric="auc")
            name = f"{model} (AUC {format_number(np.nan if score is None else score['mean'], 2)})"
            curves[name] = compute_mean_roc(
                _select_scored_predictions(results, model), positive_class
            )
    else:
        title = f"ROC of {main_model}, one-vs-rest"
        curves = {
            name: compute_mean_roc(_select_scored_predictions(results, main_model), name)
            for name in results.classes
        }
    x_axis, y_axis = (
        build_linear_axis(f"{prefix} positive rate", FALSE_POSITIVE_RATES, pad=0)
        for prefix in ("False", "True")
    )
    chart, colors = Chart(x_axis, y_axis, height=HEIGHT, title=title), assign_colors(curves)
    chart.add_reference_line([0, 1], [0, 1])
    for name in reversed(curves):
        chart.add_line([0, *FALSE_POSITIVE_RATES], [0, *curves[name]], colors[name], 2)
    return add_legend(chart.render(), colors, chart.left)


def _draw_confusion_matrix(predictions: pd.DataFrame, names: list[str], model: str) -> Drawing:
    first_repeat = predictions[predictions["repeat"] == predictions["repeat"].min()]
    counts = pd.crosstab(first_repeat["truth"], first_repeat["prediction"])
    counts = counts.reindex(index=names, columns=names, fill_value=0).to_numpy()
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    x_axis = build_category_axis(names, "Predicted class")
    chart = Chart(
        x_axis, build_row_axis(names, "True class", 18), 356, HEIGHT, f"Confusion of {model}"
    )
    scale = ColorScale(SEQUENTIAL, 0, 1, "")
    for (row, column), color in zip(
        np.ndindex(fractions.shape), scale.to_hex(fractions.ravel()), strict=True
    ):
        chart.add_rectangle(
            [column - 0.5, column + 0.5], [row - 0.5, row + 0.5], color, stroke="white"
        )
        text_color = "white" if fractions[row, column] > 0.55 else TEXT_COLOR
        chart.add_label(
            column, row, f"{counts[row, column]:,}", "middle", fill=text_color, font_size=15
        )
    return chart.render()


def _draw_calibration(results: ReportData) -> Drawing:
    table, main_model = results.get_table("calibration"), results.main_model
    x_axis = build_linear_axis("Predicted probability", [0, 1])
    y_axis = build_linear_axis("Observed frequency", [0, 1])
    chart = Chart(x_axis, y_axis, height=HEIGHT, title=f"Calibration of {main_model}")
    chart.add_reference_line([0, 1], [0, 1])
    classes = results.classes[-1:] if len(results.classes) == 2 else results.classes
    colors = {name: results.class_colors[name] for name in classes}
    for name, color in colors.items():
        rows = table[(table["model"] == main_model) & (table["class"] == name)]
        for x, y, participant_count in rows[["probability", "observed", "people"]].to_numpy():
            radius = 2 + 7 * np.sqrt(participant_count / rows["people"].max())
            chart.add_points(
                [x], [y], color, radius, [f"{format_number(participant_count)} participants"], 0.8
            )
    return add_legend(chart.render(), colors, chart.left)
