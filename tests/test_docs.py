"""The manual's examples run, and its links lead somewhere."""

import ast
import doctest
import inspect
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import REPOSITORY, rows, write

import streamtta
from streamtta.cli import main
from streamtta.learners.registry import methods

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.mark.parametrize("name", sorted(set(streamtta.__all__) - {"learners"}))
def test_every_public_name_lists_its_arguments_and_has_an_example_that_runs(name):
    text = inspect.getdoc(getattr(streamtta, name))
    example = doctest.DocTestParser().get_doctest(text, {"streamtta": streamtta}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert "Args:" in text
    assert failed == 0 < tried


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
    assert not [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()]


def test_the_readme_counts_the_learners():
    ours = [each for each in methods().values() if each.__module__.startswith("streamtta.")]
    assert f"{len(ours) - 1} learners beside the frozen model" in PAGES[0].read_text()


def test_the_tutorial_on_deploying_ends_with_the_answers_of_its_simulation():
    text = (REPOSITORY / "docs/tutorial-deploy.md").read_text()
    names = {}
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        if kind == "yaml":
            write("deploy.yaml", block.replace("samples: 1000", "samples: 70"))
        elif kind == "python":
            exec(block, names)
        else:
            for line in block.splitlines():
                result = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output
    table = streamtta.load_results("runs/deploy").predictions()
    last = ("steady", 139, names["answer"].confidence.item())
    assert last in rows(table, "learner", "position", "confidence")
    assert Path("state.pt").exists()


def test_the_benchmarks_and_scripts_import_only_what_exists():
    for path in [*REPOSITORY.glob("benchmarks/*.py"), *REPOSITORY.glob("scripts/*.py")]:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("streamtta"):
                module = __import__(node.module, fromlist=[alias.name for alias in node.names])
                assert all(hasattr(module, alias.name) for alias in node.names), path
