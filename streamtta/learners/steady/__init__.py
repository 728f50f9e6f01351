"""This package implements `steady`, streamtta's own method. docs/steady.md describes it.

`steady` trains nothing. It remembers a few numbers about each of the latest images, and answers a
batch in four steps, which `learner` puts together:

1. `neighbours` finds each image's *neighbours*, which are the images of its style in the memory
   and in the batch. It relies on `styles`, and on `repeats` to leave out repeated frames.
2. `members` runs the *members*: the frozen model, and versions of it that use the neighbours'
   statistics. On the way, `shift` measures how far the neighbours are from the source data.
3. `vote` weighs the members. The frozen model answers unless the evidence for another is clear.
4. `class_runs` favours the class of the latest images, while classes come in runs.

Throughout the package, a matrix of weights has a row for each image of the batch. Its columns are
the rows of the memory, followed by the images of the batch. Each step adds what should be
remembered about the batch to the dict `rows`, under the names of the memory's columns.
"""

from streamtta.learners.steady.learner import Steady

__all__ = ["Steady"]
