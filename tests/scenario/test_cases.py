"""Each case runs as a point, and a report compares the cases with the `published` table."""

from pathlib import Path

import pytest
from helpers import rows
from made_up import make_up

import streamtta
from streamtta import InputError
from streamtta.scenario.load import load_points

CASES = {"one": {"stream.sequence": ["a", "b"]}, "two": {"stream": {"sequence": ["c"]}}}


def sequences(scenario, **overrides):
    return {
        point.label_for(point.scenario.learners[0]): point.scenario.stream.used_domains
        for point in load_points(scenario, overrides)
    }


def test_each_case_is_a_point_and_keeps_its_name_when_it_is_chosen(scenario):
    scenario["cases"] = CASES
    assert sequences(scenario) == {"source (case one)": ["a", "b"], "source (case two)": ["c"]}
    assert sequences(scenario, case="two") == {"source (case two)": ["c"]}
    assert sequences(scenario, case="two", **{"stream.sequence": "b"}) == {
        "source (case two)": ["b"]
    }
    swept = sequences(scenario | {"sweep": {"batch_size": [4, 8]}})
    assert list(swept)[1:3] == [
        "source (case one, batch_size 8)",
        "source (case two, batch_size 4)",
    ]


def test_cases_may_be_templates_and_an_override_reaches_inside_them(scenario):
    scenario["cases"] = {"to-$name": {"each": {"name": ["b", "c"]}, "stream.sequence": ["$name"]}}
    points = load_points(scenario, {"stream.sequence.0.samples": 5})
    entries = [point.scenario.stream.sequence[0] for point in points]
    assert [(entry.domain, entry.samples) for entry in entries] == [("b", 5), ("c", 5)]


@pytest.mark.parametrize(
    ("changes", "overrides", "message"),
    [
        ({}, {"case": "tow"}, "--set case: case: unknown case 'tow'"),
        ({"cases": None}, {"case": "one"}, "there are no `cases`"),
        ({}, {"stream.sequence": "a"}, "each case has its own; also give --set case=NAME"),
        ({}, {"stream": "other.yaml"}, "each case has its own"),
        ({"cases": ["a"]}, {}, "cases: expected keys and values"),
        ({"cases": {"one": "a"}}, {}, "cases.one: expected keys and values"),
        ({"cases": {"one": {"seeds": 1}}}, {}, "only keys of `stream` and `model`"),
        (
            {"published": {"title": "t", "columns": ["a", "b"], "rows": {"bn": [1, 2]}}},
            {},
            "give 2",
        ),
    ],
)
def test_a_mistake_in_cases_or_published_is_refused(scenario, changes, overrides, message):
    with pytest.raises(InputError, match=message):
        load_points(scenario | {"cases": CASES} | changes, overrides)


def test_tune_takes_one_case(scenario):
    scenario |= {"cases": CASES, "learners": ["bn"], "sweep": {"batch_size": [16, 32]}}
    with pytest.raises(InputError, match="--set case=one"):
        streamtta.tune(scenario, "tuned.yaml")
    streamtta.tune(scenario, "tuned.yaml", overrides={"case": "two"})
    (point,) = load_points("tuned.yaml")
    assert point.scenario.stream.used_domains == ["c"]
    assert list(point.scenario.learners[0].tuned.chose) == ["batch_size"]


def reported(folder="out"):
    streamtta.report(folder, "report.md")
    table = Path("report.md").read_text(encoding="utf-8").split("\n\n")[2]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def test_cases_may_run_in_turn_and_published_figures_may_come_later(scenario):
    scenario["cases"] = CASES
    streamtta.run(scenario, "out", overrides={"case": "one"})
    part = next(Path("out").glob("*/seed-0/predictions/*.parquet"))
    written = part.stat().st_mtime_ns
    streamtta.run(scenario, "out", overrides={"case": "two"})
    table = {"title": "Table 1", "columns": ["one/b", "two"], "rows": {"source": [10, 20, 15]}}
    results = streamtta.run(scenario | {"published": table}, "out")
    assert part.stat().st_mtime_ns == written
    errors = dict(rows(results.domains(), "domain", "error_rate"))
    ours = [100 - 100 * error for error in (errors["b"], errors["c"])]
    assert reported()[1] == ["source", "here", *(f"{x:.1f}" for x in (*ours, sum(ours) / 2))]


def make_up_case(case, learner, errors, published, seed=0):
    record = {"sweep": {"case": case}, "published": {"title": "T"} | published}
    make_up("out", f"{learner} (case {case})", errors, seed, domain="y", stream=case, record=record)


def test_a_report_sets_each_figure_beside_the_published_one():
    published = {
        "metric": "accuracy",
        "columns": ["p/y", "q/x", "q"],
        "rows": {"bn": [75, 50, 40.5, 55], "tent": [60], "sar": [70]},
    }
    make_up_case("p", "bn", (1, 2), published)
    make_up_case("p", "bn", (1, 4), published, seed=1)
    make_up_case("q", "bn", (5, 7), published)
    make_up_case("p", "tent", (0, 1), published)
    assert reported() == [
        ["bn", "published", "75.0", "50.0", "40.5", "55.0"],
        ["bn", "here", "70.0", "50.0", "40.0", "53.3"],
        ["bn", "difference", "-5.0", "+0.0", "-0.5", "-1.7"],
        ["tent", "published", "-", "-", "-", "60.0"],
        ["tent", "here", "90.0", "-", "-", "-"],
        ["tent", "difference", "-", "-", "-", "-"],
        ["sar", "published", "-", "-", "-", "70.0"],
    ]


@pytest.mark.parametrize(
    ("metric", "columns", "ours"),
    [
        ("error", ["x", "y"], ["10.0", "30.0", "20.0"]),
        ("class accuracy", ["1", "p"], ["70.0", "80.0", "75.0"]),
    ],
)
def test_a_published_table_may_give_errors_or_class_accuracies(metric, columns, ours):
    make_up_case("p", "bn", (1, 3), {"metric": metric, "columns": columns, "rows": {"bn": [50]}})
    assert reported()[1][2:] == ours
