"""These functions make users' names legible in a plot, and short enough to fit."""

import textwrap
from functools import cache

from matplotlib import font_manager
from rich.cells import cell_len

from streamtta.results.text import printable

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
