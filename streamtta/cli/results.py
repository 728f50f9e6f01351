"""The commands that read results."""

from pathlib import Path

import click

import streamtta
from streamtta.cli.common import POSITIVE


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--out", metavar="FILE", help="PNG, PDF or SVG. By default DIR/error.png.")
@click.option("--window", type=POSITIVE, metavar="N", help="The samples that each point averages.")
def plot(folder: str, out: str | None, window: int | None) -> None:
    """Draw error over time."""
    path = out or Path(folder, "error.png")
    streamtta.plot(folder, path, window=window)
    click.echo(f"Wrote {path}")


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help=".md, .csv, .tex or .html. By default the terminal.")
def report(folders: tuple[str, ...], out: str | None) -> None:
    """Make tables, and a verdict on each learner."""
    streamtta.report(folders, out)
    if out:
        click.echo(f"Wrote {out}")
