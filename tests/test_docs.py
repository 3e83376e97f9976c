"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(page):
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(code_of(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    assert run_page(page).keys() > {"__name__", "__builtins__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_the_rules_in_the_manual_are_right_and_run_on_the_fused_kernels():
    import torch

    from tests.optim.cases import assert_close, make_params, params_of, snapshot, train

    page = run_page(ROOT / "docs/rules.md")
    ours = train(page["Adamax"](make_params()), 5)
    assert_close(snapshot(ours), snapshot(train(torch.optim.Adamax(make_params()), 5)))
    assert {choice.backend for choice in ours.backends().values()} == {"numba"}

    moved = params_of(train(page["NormalizedSGD"](make_params(), lr=0.5), 1))
    lengths = [(new - old).norm().item() for new, old in zip(moved, make_params(), strict=True)]
    assert lengths == pytest.approx([0.5] * 3, rel=1e-5)
