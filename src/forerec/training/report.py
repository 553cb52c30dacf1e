"""A run's report: one HTML file with no scripts, which fetches nothing."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from forerec.metrics import BinaryMetrics
from forerec.training.folder import replacing
from forerec.training.report_chart import Line, line_chart
from forerec.training.report_style import STYLE

Rows = Sequence[Mapping[str, Any]]

_NO_VALUE = "\N{EN DASH}"
_HEADLINES = {
    "auc": ("AUC", "0.5 is chance"),
    "logloss": ("Log loss", "lower is better"),
    "ne": ("Normalised entropy", "1 is a constant score"),
    "calibration": ("Calibration", "predicted over actual"),
    "rows": ("Validation rows", "held out of training"),
}


def write_report(
    path: str | Path,
    *,
    config: Mapping[str, Any],
    history: Rows,
    metrics: BinaryMetrics | None,
    tables: Mapping[str, Rows],
) -> None:
    """Write the page, or replace it whole.

    `history` holds step, epoch, train_logloss, valid_logloss, valid_auc and seconds; a curve leaves out
    values that are missing or not finite. `metrics` is of the validation rows, or None if there were none.
    """
    charts = _learning_charts(history) + ([] if metrics is None else _score_charts(metrics))
    sections = [
        _section("Metrics", "<p>No rows were held out.</p>") if metrics is None else _headlines(metrics),
        f'<div class="charts">{"".join(charts)}</div>',
        *(_section(title, _table(rows)) for title, rows in tables.items() if rows),
        _section("Settings", f"<dl>{''.join(_settings(config))}</dl>"),
    ]
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
        """style-src 'unsafe-inline'">"""
        f"<title>forerec training report</title><style>{STYLE}</style></head>\n"
        f"<body><header><h1>Training report</h1><p>{_summary(history)}</p></header>\n"
        f"<main>{''.join(sections)}</main></body></html>\n"
    )
    with replacing(Path(path)) as stream:
        stream.write(page)


def _summary(history: Rows) -> str:
    last = history[-1] if history else {}
    labels = {"step": "step {}", "epoch": "epoch {}", "seconds": "{} s"}
    facts = [label.format(_text(round(last[key], 1))) for key, label in labels.items() if key in last]
    return " \N{MIDDLE DOT} ".join(["forerec", *facts])


def _section(title: str, body: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{body}</section>\n"


def _headlines(metrics: BinaryMetrics) -> str:
    cards = []
    for key, value in metrics.result().items():
        title, hint = _HEADLINES[key]
        shown = f"{value:.4f}" if isinstance(value, float) and 1e-3 <= value < 1e3 else _text(value)
        cards.append(
            _section(title, f"<b>{shown}</b><p>{'needs both labels' if value is None else hint}</p>")
        )
    return f'<div class="cards">{"".join(cards)}</div>'


def _learning_charts(history: Rows) -> list[str]:
    def line(name: str, style: str, key: str) -> Line:
        known = [row for row in history if row.get(key) is not None and math.isfinite(row[key])]
        return Line(name, style, [(row["step"], row[key]) for row in known])

    curves = {
        "Log loss": [
            line("training", "second", "train_logloss"),
            line("validation", "first", "valid_logloss"),
        ],
        "AUC": [line("validation", "first", "valid_auc")],
    }
    return [
        _section(f"{name} during training", line_chart(drawn, "step", name, counts_x=True))
        for name, lines in curves.items()
        if (drawn := [each for each in lines if each.points])
    ]


def _score_charts(metrics: BinaryMetrics) -> list[str]:
    charts = []
    if roc := list(zip(*metrics.roc_curve(), strict=True)):
        lines = [Line("model", "first", roc, dots=False), _diagonal("chance", 1)]
        charts.append(_section("ROC curve", line_chart(lines, "false positive rate", "true positive rate")))
    predicted, observed, _ = metrics.calibration_curve()
    lines = [
        Line("rows grouped by score", "first", list(zip(predicted, observed, strict=True))),
        _diagonal("perfect", max(predicted + observed)),
    ]
    return [*charts, _section("Calibration curve", line_chart(lines, "mean score", "share of positives"))]


def _diagonal(name: str, end: float) -> Line:
    return Line(name, "guide", [(0, 0), (end, end)], dots=False)


def _table(rows: Rows) -> str:
    kinds = {key: "number" for row in rows for key in row}
    for row in rows:
        kinds.update({key: "text" for key, value in row.items() if not isinstance(value, Real | None)})

    def line(tag: str, cells: Mapping[str, Any]) -> str:
        marked = (f'<{tag} class="{kind}">{_text(cells.get(key))}</{tag}>' for key, kind in kinds.items())
        return f"<tr>{''.join(marked)}</tr>"

    head, body = line("th", {key: key for key in kinds}), "".join(line("td", row) for row in rows)
    return f'<div class="scroll"><table><thead>{head}</thead><tbody>{body}</tbody></table></div>'


def _settings(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Nested names are joined by dots. Numbers are not rounded, so that they can be copied."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            shown = _text(str(value) if isinstance(value, Real) else value)
            yield f"<div><dt>{escape(f'{prefix}{key}')}</dt><dd>{shown}</dd></div>"


def _text(value: Any) -> str:
    """Any value as escaped text."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value)) or _NO_VALUE
    if isinstance(value, Real) and not isinstance(value, bool):
        whole = isinstance(value, Integral) or 1e3 <= abs(float(value)) < 1e15
        return f"{round(value):,}" if whole else f"{float(value):.4g}"
    return _NO_VALUE if value is None else escape(str(value))
