"""This package computes errors, gains and verdicts from stored runs.

Start with `definitions`, which lists the metrics. `scores` measures them on one run, and `frame`
collects them in a data frame. `verdicts` compares each learner with its baseline.
"""
