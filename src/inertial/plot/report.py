"""One self-contained HTML page: a title, sections of text and a figure."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from html import escape
from io import BytesIO
from os import PathLike
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from inertial.plot._style import LEGEND, axes
from inertial.plot.stability import stability_map

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 46rem; margin: 2rem auto; padding: 0 1rem; }}
h1 {{ font-size: 1.5rem; line-height: 1.25; }}
h3 {{ font-size: 1.1rem; margin: 1.6rem 0 0.4rem; }}
p {{ margin: 0.4rem 0; }}
img {{ width: 100%; margin-top: 1rem; }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }}
th, td {{ padding: 0.25rem 0.5rem; border-bottom: 1px solid #ddd; text-align: right; }}
th:first-child, td:first-child {{ text-align: left; padding-left: 0; overflow-wrap: anywhere; }}
</style>
</head>
<body>
<h1>{title}</h1>
{lead}
<img alt="Figure: {title}" src="data:image/png;base64,{figure}">
{rest}
</body>
</html>
"""


def write_report(
    path: str | PathLike[str], title: str, sections: Sequence[str], draw: Callable[[Axes], object]
) -> None:
    """`title` is text and `sections` are HTML. The figure follows the first section."""
    figure = Figure(figsize=(7.4, 4.8), layout="constrained")
    draw(figure.add_subplot())
    image = BytesIO()
    figure.savefig(image, format="png", dpi=160)
    page = _PAGE.format(
        title=escape(title),
        lead=sections[0],
        figure=b64encode(image.getvalue()).decode(),
        rest="\n".join(sections[1:]),
    )
    Path(path).write_text(page, encoding="utf-8")


def run_on_map(
    lr: float,
    momentum: float,
    curvature: float,
    variance: float,
    method: str,
    ax: Axes | None = None,
) -> Axes:
    """The stability map of a run's sharpest direction, with the run marked."""
    settings = {"this run": (lr, momentum)} if lr > 0 else {}
    ax = stability_map(curvature, curvature, method, settings=settings, variance=variance, ax=ax)
    # The best setting for one direction alone would read as advice for the whole model.
    for line in ax.get_lines():
        if str(line.get_label()).startswith("best"):
            line.remove()
        elif variance and line.get_label() == "stability limit":
            line.set_label("limit without noise")
    ax.legend(loc="upper left", **LEGEND)
    ax.set_title("The sharpest direction")
    return ax


def share_bars(shares: Mapping[str, float], ax: Axes | None = None) -> Axes:
    """The parameters that hold most of the sharpest direction. `shares` has the largest first."""
    names = list(shares)[:8]
    ax = axes(ax)
    ax.barh(range(len(names)), [shares[name] for name in names])
    labels = [name if name.isprintable() else repr(name) for name in names]
    ax.set_yticks(range(len(names)), labels, parse_math=False)
    ax.invert_yaxis()
    ax.set(xlabel="share of the direction", title="Where the sharpest direction lies")
    return ax
