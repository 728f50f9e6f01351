"""Users' names, where a locale, a terminal or a font cannot show every character."""

from collections.abc import Callable

from anyascii import anyascii


def readable(text: str) -> str:
    """A file name or an argument as it was typed. In the C locale Python leaves it undecoded."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def escape_csv_formula(text: str) -> str:
    """For a cell of a CSV file, which a spreadsheet might otherwise run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def spelt(text: str, can_show: Callable[[str], bool]) -> str:
    """With Latin letters for the characters that cannot be shown: 噪声 becomes ZaoSheng."""
    return "".join(each if can_show(each) else anyascii(each) for each in text)
