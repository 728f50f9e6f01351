"""The examples in the docstrings of `streamtta.learners` run as written."""

import doctest
import inspect

import pytest

import streamtta


@pytest.mark.parametrize("name", streamtta.learners.__all__)
def test_every_public_name_has_an_example_that_runs(name):
    text = inspect.getdoc(getattr(streamtta.learners, name))
    example = doctest.DocTestParser().get_doctest(text, {"streamtta": streamtta}, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert failed == 0
    assert tried > 0
