"""These functions style figures, fit users' text into them, and save them.

The style is set on each figure's own artists. Matplotlib's `rcParams` belong to the caller and are
seen by all of its threads, so they are never changed here.
"""

import pickle
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from rich.cells import cell_len

from streamtta.files import atomic_write
from streamtta.results.outputs import FIGURE_METADATA, check_figure_path
from streamtta.results.text import escape_control_characters

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""These are Okabe and Ito's colours, without the yellow that vanishes on white."""

# Widths are in inches. `COLUMN_WIDTH` fits one column of a two-column paper.
SCREEN_WIDTH = 9.5
COLUMN_WIDTH = 3.3

_FONT_FAMILIES = (
    *("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei"),
    *("Noto Sans Devanagari", "Noto Sans Thai", "PingFang SC", "Arial Unicode MS"),
    *("Microsoft YaHei", "Malgun Gothic", "Nirmala UI"),
)
"""The first comes with Matplotlib. The others cover further scripts on Linux, macOS and Windows."""

_PDF_SCRIPT = """
import pickle, sys, matplotlib.font_manager
matplotlib.rcParams["pdf.fonttype"] = 42
matplotlib.font_manager.fontManager.ttflist, figure, metadata = pickle.load(sys.stdin.buffer)
figure.savefig(sys.stdout.buffer, format="pdf", dpi=300, metadata=metadata)
"""


@dataclass(frozen=True)
class Layout:
    """A layout holds the sizes that follow from a figure's width in inches."""

    width: float

    @property
    def is_narrow(self) -> bool:
        """Tell whether legends must go below their panels, instead of beside them."""
        return self.width < 6

    @property
    def font_size(self) -> float:
        return 7 if self.width < 8 else 9

    def characters(self, share: float) -> int:
        """Return the number of characters that fit in a share of the width."""
        return int(share * self.width * 72 / (0.58 * self.font_size))


def save_figure(figure: Figure, path: Path) -> None:
    check_figure_path(path)
    suffix = path.suffix.lower()
    with atomic_write(path) as file:
        if suffix == ".pdf":
            file.write(_render_pdf(figure))
        else:
            dpi = max(160, 1000 // figure.get_figwidth())
            figure.savefig(file, format=suffix[1:], dpi=dpi, metadata=FIGURE_METADATA[suffix])


def apply_style(axes: Axes, font_size: float) -> None:
    """Style the axes and their contents. Call this again after adding anything to the axes."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=font_size)
    for label in axes.xaxis.label, axes.yaxis.label:
        label.set_fontsize(font_size)
    style_texts(axes)


def style_texts(artist: Artist) -> None:
    """Set the font of every text, and keep dollar signs in users' names from starting a formula."""
    for text in artist.findobj(Text):
        text.set(parse_math=False, usetex=False, fontfamily=_installed_families())


def escape_undrawable(text: str) -> str:
    """Write the characters that would be drawn as empty boxes as backslash escapes."""
    drawable = _drawable_code_points()
    return "".join(
        c if ord(c) in drawable else ascii(c)[1:-1] for c in escape_control_characters(text)
    )


def shorten(name: str, width: int) -> str:
    """Fit a name in `width` by cutting out its middle, since names often differ at their ends."""
    name = escape_undrawable(name)
    if cell_len(name) <= width:
        return name
    keep = max((width * len(name) // cell_len(name) - 1) // 2, 1)
    return f"{name[:keep]}…{name[-keep:]}"


def wrap(text: str, width: int) -> str:
    """Wrap a text to about five lines at most. A wide character, as in Chinese, counts twice."""
    text = shorten(text, 5 * width)
    return textwrap.fill(text, width * len(text) // max(cell_len(text), 1) or 1)


@cache
def _installed_families() -> list[str]:
    """List the usable font families. Matplotlib draws each character in the first that has it."""
    installed = font_manager.get_font_names()
    return [family for family in _FONT_FAMILIES if family in installed]


@cache
def _drawable_code_points() -> set[int]:
    paths = map(font_manager.findfont, _installed_families())
    return {code for path in paths for code in font_manager.get_font(path).get_charmap()}


def _render_pdf(figure: Figure) -> bytes:
    """Render a PDF without Type 3 fonts, which publishers refuse.

    Only `rcParams` can turn those fonts off. The caller's must not change, so a subprocess draws.
    """
    command = [sys.executable, "-P", "-c", _PDF_SCRIPT]
    # The list of fonts is sent too, because the caller may have added some that are not installed.
    sent = pickle.dumps((font_manager.fontManager.ttflist, figure, FIGURE_METADATA[".pdf"]))
    return subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout
