"""This package opens classifiers, and presents them all to learners in the same way.

`open_model` is the entry point. It returns a `SourceModel`, from which each run takes its own
`Classifier`.
"""
