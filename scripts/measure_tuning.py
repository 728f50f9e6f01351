"""Measure what tuning without labels loses on Fashion-MNIST.

    python scripts/measure_tuning.py [FOLDER]

Each choice is graded on images and corruptions that the tuning never saw. The script takes about
four minutes on one core, and resumes if it is stopped.
"""

import sys
from pathlib import Path
from statistics import fmean

import streamtta
from streamtta.studies.tuning import CRITERIA

METHODS = ("tent", "eata", "sar", "roid", "shot", "cng-sfda")
RATES = ["1e-4", "1e-3", "1e-2", "1e-1"]


def sweep(folder, name, shards, corruptions):
    """Run the sweep, and return the rows that `tune` gives, by method and then by point."""
    domains = {kind: {"shards": shards, "corrupt": kind} for kind in corruptions}
    sequence = [{"domain": kind, "samples": 1024} for kind in corruptions]
    scenario = {
        "stream": {"root": "bundled:fashion-mnist", "domains": domains, "sequence": sequence},
        "model": {"checkpoint": "bundled:fashion-mnist/model.pt"},
    }
    points = {}
    for method in METHODS:
        learner = {"method": method} | ({"strong_view": "light"} if method == "cng-sfda" else {})
        swept = scenario | {"learners": [learner], "sweep": {f"learners.{method}.lr": RATES}}
        table = streamtta.tune(swept, folder / f"{name}-{method}.yaml", runs=folder / name / method)
        points[method] = {row["point"]: row for row in table.to_pylist()}
    return points


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "runs/measure-tuning")
    tuning = sweep(folder, "tuning", "shard-000000.tar", ["shot_noise", "brightness", "snow"])
    test = sweep(folder, "test", "shard-00000{1..4}.tar", ["gaussian_noise", "contrast", "fog"])
    errors = {
        method: [
            100 * test[method][criterion.choose(points.values())["point"]]["error"]
            for criterion in CRITERIA.values()
        ]
        for method, points in tuning.items()
    }
    errors["mean"] = list(map(fmean, zip(*errors.values(), strict=True)))
    print(f"| Learner | {' | '.join(CRITERIA)} |\n|---{'|--:' * len(CRITERIA)}|")
    for method, (by_labels, *others) in errors.items():
        print(f"| {method} | {by_labels:.1f} |", *(f"{each - by_labels:+.1f} |" for each in others))
