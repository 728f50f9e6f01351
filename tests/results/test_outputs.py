"""`report`, `plot` and `ask` replace their own earlier outputs, and no other file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY
from made_up import make_up, make_up_log
from matplotlib.figure import Figure

from streamtta import InputError, ask, plot, report
from streamtta.results.outputs import is_figure

POSITIONS = np.arange(200)
FOREIGN = "exists, and is not an earlier output"


@pytest.fixture(autouse=True)
def out():
    make_up_log("out", {"source": POSITIONS % 2, "mine": POSITIONS % 3}, POSITIONS % 3)


def test_a_report_never_replaces_the_labels():
    ask("out", "ask.csv", 5)
    labels = Path("ask.csv").read_bytes().replace(b",\r\n", b",cat\r\n")
    Path("ask.csv").write_bytes(labels)
    Path("link.csv").symlink_to("ask.csv")
    for name in "ask.csv", "link.csv":
        with pytest.raises(InputError, match="is an input of this command"):
            report("out", name, labels="ask.csv")
    for name in "ask.csv", "ask.html":
        with pytest.raises(InputError, match=FOREIGN):
            report("out", name)
    assert Path("ask.csv").read_bytes() == labels


@pytest.mark.parametrize("name", ["r.md", "r.csv", "r.tex", "r.html"])
def test_a_report_replaces_a_report_and_not_a_document_that_quotes_one(name):
    make_up("stopped", "source", [5, 5], record={"outdated": "it is to be redone"})
    make_up("other", "source", [5, 5], stream="t")
    for folders in "stopped", ["out", "other"], "out", "out":
        report(folders, name)
    paper = b"# My paper\n\n" + Path(name).read_bytes()
    Path(name).write_bytes(paper)
    with pytest.raises(InputError, match=FOREIGN):
        report("out", name)
    assert Path(name).read_bytes() == paper


def test_a_foreign_file_under_the_name_of_the_verdicts_is_kept():
    Path("out/verdicts.parquet").write_text("mine")
    with pytest.raises(InputError, match=FOREIGN):
        report("out")


@pytest.mark.parametrize("name", ["a.png", "a.pdf", "a.svg"])
def test_a_plot_replaces_a_plot_and_not_a_figure_of_the_users(name):
    plot("out", name, width=4)
    assert is_figure(Path(name))
    Figure().savefig(name)
    with pytest.raises(InputError, match=FOREIGN):
        plot("out", name)


def test_a_figure_without_the_mark_is_replaced_if_a_release_wrote_it():
    shutil.copy(REPOSITORY / "tests/released/8e4625a/stress/stress.png", "a.png")
    before = Path("a.png").read_bytes()
    plot("out", "a.png")
    assert Path("a.png").read_bytes() != before


def test_the_page_of_images_is_private_and_replaces_no_other_page():
    ask("out", "ask.csv", 5)
    assert Path("ask.html").stat().st_mode & 0o777 == 0o600
    report("out", "site.html")
    with pytest.raises(InputError, match=f"site.html {FOREIGN}"):
        ask("out", "site.csv")
    assert not Path("site.csv").exists()
