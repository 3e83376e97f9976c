"""One layout for a result, in a terminal, in a notebook and on a page."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WIDTH = 88


@dataclass(frozen=True)
class Section:
    heading: str
    paragraphs: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    header: Sequence[str] = ()

    def lines(self) -> Iterator[str]:
        yield self.heading
        for paragraph in self.paragraphs:
            yield textwrap.fill(paragraph, _WIDTH, initial_indent="  ", subsequent_indent="  ")
        rows = [[_printable(cell) for cell in row] for row in (self.header, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()

    def html(self) -> str:
        rows = [_tags("th", self.header), *(_tags("td", row) for row in self.rows)]
        table = "".join(f"<tr>{row}</tr>" for row in rows if row)
        body = _tags("p", self.paragraphs) + (table and f"<table>{table}</table>")
        return f"<section>{_tags('h3', [self.heading])}{body}</section>"


class Summary(ABC):
    """A result that prints itself, shows itself in a notebook and saves itself as a page."""

    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _sections(self) -> list[Section]: ...

    @abstractmethod
    def plot(self, ax: "Axes | None" = None) -> "Axes": ...

    def save(self, path: str | PathLike[str]) -> None:
        """Write one self-contained HTML page, with the figure."""
        from inertial.plot.report import write_report

        write_report(path, self._title(), [part.html() for part in self._sections()], self.plot)

    def __repr__(self) -> str:
        return "\n\n".join([self._title(), *("\n".join(p.lines()) for p in self._sections())])

    def _repr_html_(self) -> str:
        sections = "".join(part.html() for part in self._sections())
        # The classes keep MathJax off a dollar sign in a parameter's name.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"{_tags('h2', [self._title()])}{sections}</div>"
        )


def settings_in_words(lr: float, momentum: float | None) -> str:
    return f"learning rate {lr:.3g}" + ("" if momentum is None else f" and momentum {momentum:.3g}")


def _tags(tag: str, texts: Sequence[Any]) -> str:
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _printable(text: str) -> str:
    """A name must not steer the terminal."""
    return text if text.isprintable() else repr(text)
