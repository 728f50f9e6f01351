"""The command that prepares data."""

from typing import Any

import click

import streamtta
from streamtta.cli.common import POSITIVE, device_option, plugins_option
from streamtta.files import path_text


@click.command()
@click.argument("source", nargs=-1, required=True)
@click.option("--out", metavar="DIR", required=True, help="A new or empty folder.")
@click.option("--classes", metavar="FILE", help="Class names, one to a line, in the model's order.")
@click.option(
    "--class-order",
    type=click.Choice(["numeric", "alphabetical"]),
    help="Whether class 2 comes before class 10, or after it as for ImageFolder.",
)
@click.option("--depth", type=click.IntRange(min=0), metavar="N", help="Levels of domain folders.")
@click.option("--images", metavar="DIR", help="Where a list's or a log's paths start.")
@click.option(
    "--first-label",
    type=click.IntRange(0, 1),
    metavar="0|1",
    help="What the source's labels count from, if that is not evident.",
)
@click.option("--image-column", metavar="NAME", help="The column or tar member of images.")
@click.option("--label-column", metavar="NAME", help="The column or member of labels, or `none`.")
@click.option("--domain-column", metavar="NAME", help="The column of domains.")
@click.option("--time-column", metavar="NAME", help="A log's column of times, or `none`.")
@click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy", "ymd"]),
    help="How a log writes a date such as 01/02/2024.",
)
@click.option("--time-zone", metavar="ZONE", help="Of a log's times, such as Europe/Berlin.")
@click.option(
    "--time-unit",
    type=click.Choice(["seconds", "milliseconds", "days"]),
    help="What a log's times count, if they are small numbers.",
)
@click.option("--unlabelled", is_flag=True, help="Folders are no classes; labels may be absent.")
@click.option(
    "--pixel-range",
    type=(float, float),
    metavar="BLACK WHITE",
    help="Of images with more than 8 bits, such as 0 4095.",
)
@click.option("--shard-size", type=POSITIVE, default=5000, metavar="N", help="Samples (5000).")
@click.option("--skip-unreadable", is_flag=True, help="Leave out images that cannot be read.")
def pack(source: tuple[str, ...], out: str, **options: Any) -> None:
    """Turn images into WebDataset shards.

    SOURCE is class folders or a tree of them, a folder of images, list files, CIFAR-C arrays, a
    Hugging Face data set or its Parquet files, or compressed tars. Or it is a log: a CSV file,
    workbook or Parquet table with a `path`, optionally a `label` and a `time`, and other columns.
    """
    for domain, size in streamtta.pack(source, out, **options).items():
        click.echo(f"{domain}: {size:,} samples")
    click.echo(f"Wrote the shards and a stream.yaml to {path_text(out)}")


# MERGED training.py: The command that trains a source model.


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
