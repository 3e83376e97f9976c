"""The printed form, the notebook form, the figures and the saved page."""

import os
import re
import shutil
import subprocess
from html import escape

import pytest
import torch
from matplotlib.figure import Figure

from inertial import diagnose, tune

from .helpers import Bowl, call, classify, labelled, mlp, sgd

NAME = "<img src=x onerror=\"document['title']='run'\">$a_&amp;\x1b[2J"


@pytest.fixture(scope="module")
def found():
    model = torch.nn.ModuleDict({NAME: mlp()})
    return diagnose(model, lambda m, batch: classify(m[NAME], batch), labelled(), sgd(model))


def labelled_lines(ax):
    return {line.get_label(): line for line in ax.get_lines()}


def test_terminal(found):
    text = str(found)
    assert f"{found.max_lr:.3g}" in text
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 88


def test_notebook(found):
    assert escape(NAME) in found._repr_html_()
    assert "<img" not in found._repr_html_()


def test_the_run_is_marked_on_the_map(found):
    lines = labelled_lines(found.plot(Figure().add_subplot()))
    assert lines["this run"].get_xydata().tolist() == [[0.1, 0.9]]
    assert not any(label.startswith("best") for label in lines)


def test_the_advice_is_marked_among_the_trials(tmp_path):
    model = Bowl([1, 0.01])
    advice = tune(model, call, [0.5, 1.5], sgd(model), 200)
    lines = labelled_lines(advice.plot(Figure().add_subplot()))
    assert lines[f"advice: {advice.lr:.3g}"].get_xdata()[0] == advice.lr
    drawn = {x for label, line in lines.items() if "steps" in label for x in line.get_xdata()}
    assert drawn == {trial.lr for trial in advice.trials}
    advice.save(tmp_path / "advice.html")
    assert f"learning rate {advice.lr:.3g}" in (tmp_path / "advice.html").read_text()


def test_without_a_limit_the_figure_shows_where_the_sharpness_lies():
    model = torch.nn.ModuleDict({NAME: mlp()})
    optimizer = torch.optim.Adagrad(model.parameters())
    found = diagnose(model, lambda m, batch: classify(m[NAME], batch), labelled(), optimizer)
    figure = Figure()
    bars = found.plot(figure.add_subplot()).patches
    assert [bar.get_width() for bar in bars] == list(found.sharpest.values())
    figure.draw_without_rendering()  # the name is not taken for TeX


@pytest.mark.parametrize(("curvature", "lr"), [(-1, 0.1), (1, 0.0)])
def test_a_run_with_no_place_on_the_map_is_saved(curvature, lr, tmp_path):
    model = Bowl([curvature])
    found = diagnose(model, call, [1.0], sgd(model, lr))
    found.save(str(tmp_path / "report.html"))
    assert escape(found.verdict) in (tmp_path / "report.html").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_in_a_browser(found, tmp_path):
    page = tmp_path / "report.html"
    found.save(page)
    source = page.read_text(encoding="utf-8")
    assert not re.search(r"https?:|href=|url\(", source)

    # The page's own policy forbids scripts, so the probe is added to a copy without it.
    probe = """<script>onload = () => document.body.dataset.seen = [
        document.images.length, document.images[0].naturalWidth > 1000,
        document.documentElement.scrollWidth <= innerWidth]</script>"""
    page.write_text(source.replace("Content-Security-Policy", "") + probe, encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--window-size=500,900"),
        f"--user-data-dir={tmp_path / 'profile'}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    command = ["chromium", *flags, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert 'data-seen="1,true,true"' in dom
    assert "<title>SGD at learning rate 0.1" in dom
    assert escape(NAME, quote=False) in dom
