"""What all figures share: their look, and how they are saved.

The look is set on each figure's own artists. Matplotlib's `rcParams` belong to the caller, and
are seen by all of its threads, so they are never changed here.
"""

import pickle
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from rich.cells import cell_len

from streamtta.files import atomic_write
from streamtta.results.outputs import FIGURE_MARKS, check_figure_path
from streamtta.results.text import printable

# MERGED fonts.py: These functions make users' names legible in a plot, and short enough to fit.


_FAMILIES = (
    *("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei"),
    *("Noto Sans Devanagari", "Noto Sans Thai", "PingFang SC", "Arial Unicode MS"),
    *("Microsoft YaHei", "Malgun Gothic", "Nirmala UI"),
)
"""The first comes with Matplotlib. The others cover further scripts on Linux, macOS and Windows."""


@cache
def font_families() -> list[str]:
    """List the installed families. Matplotlib draws each character in the first that has it."""
    installed = font_manager.get_font_names()
    return [family for family in _FAMILIES if family in installed]


def legible(text: str) -> str:
    """Write the characters that would be drawn as empty boxes as backslash escapes."""
    return "".join(c if ord(c) in _drawable() else ascii(c)[1:-1] for c in printable(text))


def shortened(name: str, width: int) -> str:
    """Cut a name in the middle, since names often differ at their ends."""
    name = legible(name)
    if cell_len(name) <= width:
        return name
    keep = max((width * len(name) // cell_len(name) - 1) // 2, 1)
    return f"{name[:keep]}…{name[-keep:]}"


def wrapped(text: str, width: int) -> str:
    text = shortened(text, 5 * width)
    return textwrap.fill(text, width * len(text) // max(cell_len(text), 1) or 1)


@cache
def _drawable() -> set[int]:
    fonts = (font_manager.get_font(font_manager.findfont(family)) for family in font_families())
    return {code for font in fonts for code in font.get_charmap()}


# Okabe and Ito's colours, less the yellow that vanishes on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

SCREEN_WIDTH = 9.5
COLUMN_WIDTH = 3.3
"""In inches, as in a paper of two columns."""

_WRITE_PDF = """
import pickle, sys, matplotlib.font_manager
matplotlib.rcParams["pdf.fonttype"] = 42
matplotlib.font_manager.fontManager.ttflist, figure, mark = pickle.load(sys.stdin.buffer)
figure.savefig(sys.stdout.buffer, format="pdf", dpi=300, metadata=mark)
"""


def apply_style(axes: Axes, font_size: float) -> None:
    """To all that the axes hold by now."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=font_size)
    for label in axes.xaxis.label, axes.yaxis.label:
        label.set_fontsize(font_size)
    style_texts(axes)


def style_texts(artist: Artist) -> None:
    for text in artist.findobj(Text):
        # A name may hold dollar signs.
        text.set(parse_math=False, usetex=False, fontfamily=font_families())


def save_figure(figure: Figure, path: Path) -> None:
    check_figure_path(path)
    kind = path.suffix.lower()
    with atomic_write(path) as file:
        if kind == ".pdf":
            file.write(_pdf(figure))
        else:
            dpi = max(160, 1000 // figure.get_figwidth())
            figure.savefig(file, format=kind[1:], dpi=dpi, metadata=FIGURE_MARKS[kind])


def _pdf(figure: Figure) -> bytes:
    """Publishers refuse Type 3 fonts. Only `rcParams` can avoid them, so another process draws."""
    command = [sys.executable, "-P", "-c", _WRITE_PDF]
    # The caller may have added fonts that are not installed.
    sent = pickle.dumps((font_manager.fontManager.ttflist, figure, FIGURE_MARKS[".pdf"]))
    return subprocess.run(command, input=sent, stdout=subprocess.PIPE, check=True).stdout
