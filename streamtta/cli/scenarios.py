"""The commands that take or make a scenario."""

import json
import textwrap
from pathlib import Path
from typing import Any

import click

import streamtta
from streamtta import bundled
from streamtta.cli.common import POSITIVE, device_option, overrides_option, plugins_option

_SLURM_OPTIONS = ("partition", "gpus", "cpus", "minutes", "memory_gb", "account")


@click.command()
@click.argument("scenario")
@click.option("--out", metavar="DIR", help="By default runs/<the scenario's name>.")
@overrides_option
@device_option
@plugins_option
@click.option("--overwrite", is_flag=True, help="Redo the runs in DIR that were made otherwise.")
@click.option(
    "--redo", metavar="LEARNER", multiple=True, help="Run this learner again in any case."
)
@click.option("--jobs", type=POSITIVE, metavar="N", help="Runs at once.")
@click.option("--cluster", type=click.Choice(["slurm"]), help="Submit a job array, and wait.")
@click.option("--partition", metavar="NAME", help="Slurm: the partition.")
@click.option(
    "--gpus", type=click.IntRange(0, 1), metavar="0|1", help="Slurm: GPUs per run (1 for cuda)."
)
@click.option("--cpus", type=POSITIVE, metavar="N", help="Slurm: cores per run (1).")
@click.option("--time", "minutes", type=POSITIVE, metavar="MINUTES", help="Slurm: limit (240).")
@click.option("--memory", "memory_gb", type=POSITIVE, metavar="GB", help="Slurm: memory per run.")
@click.option("--account", metavar="NAME", help="Slurm: the account to charge.")
def run(scenario: str, out: str | None, **options: Any) -> None:
    """Run a scenario, or carry on with one.

    SCENARIO is a YAML file, or the name of a bundled scenario.
    """
    cluster = take_cluster(options)
    _print_errors(streamtta.run(scenario, out, cluster=cluster, **options).folder)


def take_cluster(options: dict[str, Any]) -> "streamtta.Slurm | None":
    """Remove the options for Slurm, and return what they ask for."""
    asked = {name: value for name in _SLURM_OPTIONS if (value := options.pop(name)) is not None}
    if options.pop("cluster"):
        return streamtta.Slurm(**asked)
    if asked:
        raise click.UsageError("the options for Slurm need --cluster slurm")
    return None


def _print_errors(folder: Path) -> None:
    from rich.console import Console

    from streamtta.results.report.reporting import next_step, print_errors

    print_errors(Console(), folder)
    click.echo(f"\nTables and error.png are in {folder}. {next_step(folder)}")


@click.command()
@click.argument("scenario")
@overrides_option
@plugins_option
@device_option
@click.option("--draw", metavar="FILE", help="Draw the stream, as PNG, PDF or SVG.")
def check(scenario: str, **options: Any) -> None:
    """Validate a scenario, and try its source model."""
    streamtta.check(scenario, **options)


@click.command()
@click.argument("name", default="quickstart")
@click.option("--out", metavar="DIR", default=".", help="By default the current folder.")
def init(name: str, out: str) -> None:
    """Copy a bundled scenario, with its stream, to edit."""
    for path in streamtta.init(name, out):
        click.echo(f"Wrote {path}")


@click.command("list")
@plugins_option
def list_(plugins: tuple[str, ...]) -> None:
    """Show learners, corruptions and bundled scenarios."""
    catalog = streamtta.catalog(plugins)

    def entry(name: str, text: str, width: int) -> None:
        start = f"  {name:<{width}} "
        click.echo(
            textwrap.fill(
                text,
                100,
                initial_indent=start,
                subsequent_indent=" " * len(start),
                break_on_hyphens=False,
            )
        )

    click.secho("Learners", bold=True)
    for name, learner in catalog["learners"].items():
        entry(name, learner["summary"], 12)
        defaults = {
            key: json.dumps(value, default=str) for key, value in learner["options"].items()
        }
        if defaults:
            entry(
                "",
                " ".join(f"{key}={value}" for key, value in defaults.items()).replace('"', ""),
                14,
            )
    click.secho("\nCorruptions", bold=True)
    entry("", ", ".join(catalog["corruptions"]), 0)
    for heading, names in bundled.groups().items():
        click.secho(f"\nScenarios {heading}", bold=True)
        for name in names:
            entry(name, catalog["scenarios"][name], 24)


@click.command()
@plugins_option
def schema(plugins: tuple[str, ...]) -> None:
    """Print a JSON Schema of scenarios, for editors."""
    from streamtta.listing import json_schema

    click.echo(json_schema(plugins))


# MERGED studies.py: The commands that run a scenario many times to answer one question.


_AS_FOR_RUN = [option for option in run.params if option.name not in ("scenario", "out")]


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
    cluster = take_cluster(options)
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

    cluster = take_cluster(options)
    points = streamtta.tune(scenario, out, by=by, cluster=cluster, **options)
    for table in choice_tables(points, by):
        print_table(Console(), table)
    click.echo(f"\nWrote {out}. Run it on the stream that you report, with --set stream=FILE.")
