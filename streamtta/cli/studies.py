"""The commands that run a scenario many times to answer one question."""

from typing import Any

import click

import streamtta
from streamtta.cli import scenarios
from streamtta.cli.common import POSITIVE

_AS_FOR_RUN = [option for option in scenarios.run.params if option.name not in ("scenario", "out")]


@click.command(params=[*_AS_FOR_RUN])
@click.argument("scenario")
@click.option("--out", metavar="DIR", help="By default runs/<the scenario's name>-stress.")
@click.option("--search", is_flag=True, help="Find each breaking point, and save it in DIR/breaks.")
@click.option(
    "--samples", type=POSITIVE, metavar="N", help="Of a condition. By default about 2560."
)
@click.option("--only", metavar="STRESS,...", help="Such as class-runs,small-batches.")
def stress(scenario: str, out: str | None, only: str | None, **options: Any) -> None:
    """Find the conditions under which adapting hurts.

    They are derived from the stream of SCENARIO: classes in runs, a long tail, mixed and short
    domains, small batches, a long horizon, no shift, and junk frames.
    """
    cluster = scenarios.take_cluster(options)
    streamtta.stress(scenario, out, only=only or (), cluster=cluster, **options)


@click.command(params=[*_AS_FOR_RUN])
@click.argument("scenario")
@click.option("--out", metavar="TUNED.yaml", required=True, help="The scenario to write.")
@click.option(
    "--by",
    default="labels",
    metavar="CRITERION",
    help="labels (the default), or without them entropy, infomax or nuclear-norm.",
)
@click.option("--runs", metavar="DIR", help="By default runs/<the scenario's name>-tuning.")
def tune(scenario: str, out: str, by: str, **options: Any) -> None:
    """Choose each learner's settings from a sweep.

    SCENARIO has a `sweep`, and its stream is the one to tune on.
    """
    from rich.console import Console

    from streamtta.results.report.formats import print_table
    from streamtta.studies.tuning import choice_tables

    cluster = scenarios.take_cluster(options)
    points = streamtta.tune(scenario, out, by=by, cluster=cluster, **options)
    for table in choice_tables(points, by):
        print_table(Console(), table)
    click.echo(f"\nWrote {out}. Run it on the stream that you report, with --set stream=FILE.")
