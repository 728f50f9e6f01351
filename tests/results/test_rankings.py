"""A report on several streams sums up each learner over them."""

from made_up import csv_report, make_up, markdown_report

import streamtta
from streamtta.store.record import current_behaviour


def test_the_table_across_streams_gives_mean_rank_and_worst_case():
    errors = {"source": (6, 8), "steady": (3, 4), "wild": (1, 9)}
    for learner, (first, second) in errors.items():
        make_up("one", learner, [first] * 2)
        make_up("two", learner, [second] * 2, stream="t")
    make_up("one", "once", [0, 0])
    text = markdown_report(["one", "two"])
    assert "| learner | one | two | mean | mean rank | worst error | worst gain |" in text
    assert "| steady | 30.0 | **40.0** | 35.0 | 1.5 | 40.0 | +30.0 |" in text
    assert "| wild | 10.0 | 90.0 | 50.0 | 2.0 | 90.0 | -10.0 |" in text
    assert "| once | **0.0** | - | - | - | - | - |" in text
    assert float(csv_report(["one", "two"])["source", "across", "mean rank"]) == 2.5


def test_learners_that_tie_share_their_ranks():
    for learner, errors in {"source": (6, 8), "mine": (6, 4)}.items():
        make_up("one", learner, [errors[0]] * 2)
        make_up("two", learner, [errors[1]] * 2, stream="t")
    found = csv_report(["one", "two"])
    assert found["mine", "across", "mean rank"] == "1.25"
    assert found["source", "across", "mean rank"] == "1.75"


def test_one_stream_under_two_protocols_has_a_column_for_each():
    for folder, reset, errors in ("continual", "never", 4), ("episodic", "segment", 2):
        make_up(folder, "source", [6, 6], reset=reset)
        make_up(folder, "mine", [errors] * 2, reset=reset)
    text = markdown_report(["continual", "episodic"])
    assert "| mine | **40.0** | **20.0** | 30.0 | 1.0 | 40.0 | +20.0 |" in text
    assert "On episodic: scored before, batch 64, reset at segments." in text


def test_versions_are_marked_in_legends_and_not_averaged_across_streams():
    older = {"behaviour": current_behaviour() | {"mine": 0}}
    make_up("one", "mine", [1, 1], record=older)
    make_up("two", "mine", [3, 3], stream="t")
    text = markdown_report(["one", "two"])
    assert r"| mine \[older version\] | 10.0 | - |" in text
    assert "| mine | - | 30.0 |" in text
    (entry,) = streamtta.plot("one").axes[0].get_legend().texts
    assert entry.get_text() == "mine (older version): 10.0%"
