"""This test runs the researcher's tutorial as it is written, but on fewer samples."""

import re
import shlex
from pathlib import Path

from click.testing import CliRunner
from helpers import REPOSITORY, read, rows

from streamtta.cli import main


def test_the_tutorial_leads_to_a_latex_table_and_two_pdf_figures():
    text = (REPOSITORY / "docs/tutorial-research.md").read_text()
    text = re.sub(r"samples: \d+", "samples: 8", text).replace("repeat: 4", "repeat: 2")
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(content)
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    printed = ""
    for command in script.splitlines():
        result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        printed += result.output

    assert "What choosing without labels loses" in printed
    latex = Path("results.tex").read_text()
    assert "{learner} & {shuffled} & {correlated} & {mean} & {mean rank}" in latex
    assert "{confident} & {labels} & {other samples} & {lr 1e" in latex
    assert ("confident", "tent") in rows(
        read("runs/shuffled/verdicts.parquet"), "learner", "baseline"
    )
    assert len(list(Path("runs/correlated/confident").iterdir())) == 3
    assert all(Path(name).read_bytes().startswith(b"%PDF") for name in ("rounds.pdf", "cost.pdf"))
