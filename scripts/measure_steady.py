"""Remake one table of docs/steady.md, which gives the arguments for each.

The table is printed in Markdown, with a row for each learner and a column for each stream.
"""

import argparse
from pathlib import Path
from typing import Any

import yaml

import streamtta

Overrides = dict[str, Any]
Column = list[tuple[str | dict[str, Any], Overrides]]
"""A column of a table lists scenarios, each with the keys to override in it."""

RUNS = {"stream.order": {"dirichlet": 0.1}}
CLIPS = {"stream.clips": 30}
# Class shares fall geometrically, so these ratios give one class 78% and 99% of the images.
MOSTLY_ONE_CLASS = {"stream.imbalance": {"ratio": 1e6}}
ONE_CLASS = {"stream.imbalance": {"ratio": 1e18}}
CASES = ["continual", "runs", "mixed", "clean", "clean-runs", "long-tail"]
RIVALS = ["source", "steady", "bn", "unmix-tns"]
VARIANTS = [
    "source",
    "steady",
    {"method": "steady", "name": "no-caution", "caution": 0},
    {"method": "steady", "name": "no-domains", "find_domains": False},
    {"method": "steady", "name": "no-runs", "follow_runs": False},
    {"method": "steady", "name": "early", "member": "early"},
    {"method": "steady", "name": "full", "member": "full"},
]
WITH_LABELS = {
    "learners": [{"method": "steady", "name": "labels"}],
    "feedback": {"share": 0.02, "delay": 256},
}


def in_turn(domains: list[str], samples: int) -> Overrides:
    return {"stream.sequence": [{"domain": name, "samples": samples} for name in domains]}


def mixed(domains: list[str], samples: int) -> Overrides:
    return {"stream.sequence": [{"mix": domains, "samples": samples * len(domains)}]}


def fashion(args: argparse.Namespace) -> dict[str, Column]:
    overrides = {case: {"case": case} for case in CASES}
    overrides["batches-of-2"] = {"case": "continual", "batch_size": 2}
    return {name: [("fashion-steady", each)] for name, each in overrides.items()}


def ablation(args: argparse.Namespace) -> dict[str, Column]:
    rows = {"learners": VARIANTS}, WITH_LABELS
    return {case: [("fashion-steady", {"case": case} | each) for each in rows] for case in CASES}


def cameras(args: argparse.Namespace) -> dict[str, Column]:
    """Play what deployed cameras often see, which is clips and few classes."""
    three = mixed(["clean", "fog", "blur"], 1500)
    overrides = {
        "one-class": in_turn(["clean"], 1000) | ONE_CLASS,
        "mostly-one-class": in_turn(["clean"], 1000) | MOSTLY_ONE_CLASS,
        "clips": in_turn(["clean"], 4500) | CLIPS,
        "clips-mostly-of-one-class": in_turn(["clean"], 1500) | CLIPS | MOSTLY_ONE_CLASS,
        "three-cameras": three | CLIPS,
    }
    common = {"learners": RIVALS}
    return {name: [("fashion-continual", each | common)] for name, each in overrides.items()}


def photos(args: argparse.Namespace) -> dict[str, Column]:
    """Play packed domains, of which the first is the one that the model was trained on."""
    source, *targets = args.domains
    stream = {"root": args.data, "domains": {name: {"shards": name} for name in args.domains}}
    scenario = {"stream": stream, "model": args.model, "learners": RIVALS}
    return {
        "shuffled": [(scenario, in_turn(targets, args.samples))],
        "runs": [(scenario, in_turn(targets, args.samples) | RUNS)],
        "source-runs": [(scenario, in_turn([source], args.samples) | RUNS)],
    }


def corruptions(args: argparse.Namespace) -> dict[str, Column]:
    """Play one packed domain of photos, clean and under three corruptions."""
    domains = {
        "clean": {"shards": "."},
        "noise": {"shards": ".", "corrupt": "gaussian_noise", "severity": 3},
        "blur": {"shards": ".", "corrupt": "motion_blur", "severity": 3},
        "fog": {"shards": ".", "corrupt": "fog", "severity": 5},
    }
    stream = {"root": args.data, "domains": domains}
    scenario = {"stream": stream, "model": args.model, "learners": ["source", "steady"]}
    return {name: [(scenario, in_turn([name], args.samples))] for name in domains}


def errors_by_learner(results: streamtta.Results) -> dict[str, float]:
    """Return each learner's error in %, over all its seeds."""
    wrong: dict[str, list[bool]] = {}
    for row in results.predictions().select(["learner", "label", "prediction"]).to_pylist():
        name = row["learner"].partition(" (")[0]
        wrong.setdefault(name, []).append(row["prediction"] != row["label"])
    return {name: 100 * sum(each) / len(each) for name, each in wrong.items()}


def main() -> None:
    tables = {each.__name__: each for each in (fashion, ablation, cameras, photos, corruptions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("out", type=Path, help="the folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--learners", nargs="+", help="run only these methods")
    parser.add_argument("--data", help="the folder of packed images")
    parser.add_argument("--domains", nargs="+", help="its domains, the model's own first")
    parser.add_argument("--samples", type=int, default=400, help="the images of each of them")
    parser.add_argument("--model", type=yaml.safe_load, help="a scenario's `model`, as YAML")
    args = parser.parse_args()

    common: Overrides = {"seeds": args.seeds}
    if args.learners:
        common["learners"] = args.learners
    columns: dict[str, dict[str, float]] = {}
    for name, column in tables[args.table](args).items():
        columns[name] = {}
        for number, (scenario, overrides) in enumerate(column):
            folder = args.out / f"{name}-{number}"
            results = streamtta.run(scenario, folder, overrides=overrides | common)
            columns[name] |= errors_by_learner(results)
    print("| |", " | ".join(columns), "| mean |")
    for learner in columns[name]:
        errors = [each[learner] for each in columns.values()]
        cells = (f"{error:.1f}" for error in [*errors, sum(errors) / len(errors)])
        print(f"| `{learner}` |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
