from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from forerec.errors import StorageError
from forerec.metrics import BinaryMetrics
from forerec.tasks import TASKS, Objective
from forerec.training.report.page import write_report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def lines(self):
        return [
            np.array([pair.split(",") for pair in attributes["points"].split()], dtype=float)
            for tag, attributes in self.tags
            if tag == "polyline"
        ]


def measured(logits, labels):
    metrics = BinaryMetrics()
    metrics.update(torch.as_tensor(logits), torch.as_tensor(labels))
    return {"y": metrics}


def losses(*values):
    return [{"step": 10 * n, "train_logloss": value} for n, value in enumerate(values, 1)]


@pytest.fixture
def report(tmp_path):
    def write(**given):
        arguments = {
            "config": {},
            "history": [],
            "kept": {},
            "metrics": {},
            "dependence": {},
            "tables": {},
            **given,
        }
        write_report(tmp_path / "report.html", objective=Objective(TASKS["binary"], ["y"]), **arguments)
        return Page(tmp_path / "report.html")

    return write


def test_the_headline_and_the_area_under_the_drawn_curve_are_the_auc(report):
    random = np.random.default_rng(0)
    labels = random.random(3000) < 0.2
    logits = random.normal(size=3000) + labels
    page = report(metrics=measured(logits, labels))
    auc = roc_auc_score(labels, logits)
    assert {f"{auc:.4f}", "3,000"} <= set(page.texts)
    curve = page.lines()[0]
    false, true = ((curve - curve[0]) / (curve[-1] - curve[0])).T
    assert np.trapezoid(true, false) == pytest.approx(auc, abs=2e-3)


def test_a_learning_curve_is_drawn_to_scale_without_its_missing_values(report):
    (line,) = report(history=losses(0.9, None, 0.6, float("nan"), 0.5, float("inf"))).lines()
    assert np.diff(line[:, 0]) == pytest.approx([np.ptp(line[:, 0]) / 2] * 2, abs=0.2)
    first_drop, second_drop = np.diff(line[:, 1])
    assert first_drop > 0
    assert first_drop / second_drop == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    "values", [[0.5], [0.0], [0.5, 0.5], [0.5, 0.5 + 1e-15], [1e-30, 0], [0.7, 1e30], np.linspace(1, 0, 5000)]
)
def test_every_history_fits_inside_its_chart(report, values):
    (line,) = report(history=losses(*values)).lines()
    assert ((line > 0) & (line < [480, 300])).all()
    assert min(len(values), 1000) <= len(line) <= 1001


def test_the_kept_model_is_named_and_marked(report):
    history = [row | {"epoch": row["step"] / 10} for row in losses(0.9, 0.5, 0.6)]
    page = report(history=history, kept=history[1])
    curve, mark = page.lines()
    assert set(mark[:, 0]) == {curve[1, 0]}
    assert any("epoch 2, step 20" in text for text in page.texts)


def test_one_class_has_no_roc_curve_and_says_why(report):
    page = report(metrics=measured([0.0, 1.0], [0, 0]))
    assert "needs labels that differ" in page.texts
    assert "ROC curve" not in page.texts


def test_users_text_stays_text_and_nothing_is_fetched(report):
    text = '"></td><script src="x.js">alert(1)</script><img src=x> & größe'
    page = report(
        config={text: text, "nested": {"list": [text]}},
        tables={text: [{text: text}]},
        history=losses(0.5),
        dependence={"y": {text: 0.1}},
        metrics=measured([0.0, 1.0], [0, 1]),
    )
    assert page.texts.count(text) == 7
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert not {"src", "href"} & {name for _, attributes in page.tags for name in attributes}


def test_tables_show_every_rows_columns_and_settings_keep_their_digits(report):
    page = report(
        config={"optimizer": {"lr": 0.0123456789}, "file": "caf\udce9.csv"},
        tables={"Tables": [{"name": "item", "rows": 10**6}, {"name": "user", "hits": 0.98765}]},
    )
    assert {"optimizer.lr", "0.0123456789", "1,000,000", "hits", "0.9877", r"caf\udce9.csv"} <= set(
        page.texts
    )


def test_a_failed_write_names_the_file_and_leaves_nothing_behind(report, tmp_path):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(StorageError, match=r"report\.html"):
        report()
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
