"""The command that trains a source model."""

from typing import Any

import click

import streamtta
from streamtta.cli.common import POSITIVE, device_option, plugins_option


@click.command()
@click.argument("shards", nargs=-1, required=True)
@click.option("--arch", metavar="NAME", required=True, help="Such as timm/resnet18.a1_in1k.")
@click.option("--out", metavar="FILE", required=True, help="The checkpoint to write.")
@click.option("--pretrained", is_flag=True, help="Start from the published weights.")
@click.option(
    "--head",
    type=click.Choice(["bottleneck", "plain"]),
    help="256 units and BatchNorm before the classifier, or the architecture's own head. "
    "(bottleneck if the architecture has BatchNorm)",
)
@click.option("--epochs", type=POSITIVE, default=6, metavar="N", help="(6)")
@click.option("--resize", type=POSITIVE, metavar="N", help="The side of the square to resize to.")
@click.option(
    "--crop", type=POSITIVE, metavar="N", help="The side of the crop that the model sees."
)
@click.option(
    "--lr",
    type=click.FloatRange(0, min_open=True),
    metavar="RATE",
    help="(0.002 if pretrained, or else 0.05)",
)
@click.option("--batch-size", type=POSITIVE, default=64, metavar="N", help="(64)")
@click.option("--flip/--no-flip", default=True, help="Whether images may be mirrored.")
@click.option("--seed", type=int, default=0, metavar="N", help="(0)")
@device_option
@plugins_option
def train(shards: tuple[str, ...], arch: str, out: str, **options: Any) -> None:
    """Train a source model on one domain, or several pooled."""
    error = streamtta.train(shards, arch, out, **options)
    click.echo(f"Wrote {out}, whose error on the held-out tenth is {error:.1%}")
