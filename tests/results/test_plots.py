"""These tests draw made-up runs, and read the lines back from the figure."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest
from helpers import CNG
from made_up import AWKWARD, make_up

import streamtta
from streamtta import InputError, plot

pytestmark = pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout")


def legend(axes):
    return [text.get_text() for text in axes.get_legend().texts]


def curves(axes):
    pairs = zip(legend(axes), axes.lines, strict=False)
    return {name: line.get_xydata().round(6).tolist() for name, line in pairs}


def test_the_plot_shows_windowed_error_seeds_domains_and_the_end_of_warm_up():
    for seed, errors in enumerate([[1, 7], [3, 9]]):
        make_up("out", "_mine", errors, seed, steps={"voting": [0] * 3 + [1] * 9})
    (axes,) = plot("out", "error.png", window=100).axes
    curve, mark = axes.lines
    assert np.interp([500, 1050, 1200], *curve.get_data()) == pytest.approx([20, 50, 80])
    assert list(mark.get_xdata()) == [300]
    assert len(axes.collections) == 1
    assert axes.get_legend().get_title().get_text() == "mean over samples"
    assert legend(axes) == ["_mine: 30.0%", "end of warm-up"]
    assert [text.get_text() for text in axes.child_axes[0].get_xticklabels()] == ["x", AWKWARD]
    assert Path("error.png").read_bytes().startswith(b"\x89PNG")


def test_a_pdf_fits_a_column_has_real_text_and_leaves_the_callers_settings_alone(monkeypatch):
    def refuse(*_):
        raise AssertionError("other threads would see this")

    make_up("out", "mine", [1, 7])
    monkeypatch.setattr(matplotlib.RcParams, "__setitem__", refuse)
    assert plot("out", "error.pdf").get_figwidth() == 3.3
    written = Path("error.pdf").read_bytes()
    assert b"/FontFile2" in written
    assert b"/Type3" not in written


def test_long_names_and_names_that_no_font_has_stay_legible():
    for learner in "\U00010fff", "Ωж", "a\nb\x1b[2J", "long " * 60:  # No font has the first.
        make_up("out", learner, [1, 7], domain="很长的名字" * 20)
    for width in 3.3, 9.5:
        figure = plot("out", "error.png", width=width)
        figure.draw_without_rendering()
        (axes,) = figure.axes
        assert {r"\U00010fff: 20.0%", "Ωж: 20.0%", r"a\nb\x1b[2J: 20.0%"} < set(legend(axes))
        assert (axes.bbox.size / figure.dpi > [0.45 * width, 1.4]).all()
        assert figure.bbox.padded(1).count_contains(axes.get_tightbbox().corners()) == 4


def test_25_learners_get_distinct_styles_in_panels_that_fit_a_page():
    make_up("out", "source", [9, 9])
    for number in range(24):
        make_up("out", f"method-{number}", [number % 9, 3], record={"place": number})
    figure = plot("out", width=3.3)
    assert [len(axes.lines) for axes in figure.axes] == [7] * 4
    assert figure.get_figheight() < 9
    for axes in figure.axes:
        assert len({line.get_color() for line in axes.lines}) == 7
    points = plot("out", by="cost").axes[0].get_legend().legend_handles
    assert len({(point.get_color(), point.get_marker()) for point in points}) == 25


def test_a_learner_has_the_same_name_and_style_in_every_case():
    for case in "ab":
        for learner in "bn", "tent":
            record = {"sweep": {"case": case}}
            make_up("out", f"{learner} (case {case})", [1, 1], stream=case, record=record)
    first, second = plot("out").axes
    assert [axes.get_title("left") for axes in (first, second)] == ["out, case a", "out, case b"]
    assert legend(first) == legend(second) == ["bn: 10.0%", "tent: 10.0%"]
    assert [line.get_color() for line in first.lines] == [line.get_color() for line in second.lines]


def test_learners_are_chosen_by_name():
    swept = {"sweep": {"learners.tent.lr": "1", "batch_size": "8"}}
    for learner, record in ("source", {}), ("bn", {}), ("tent (lr 1, batch_size 8)", swept):
        make_up("out", learner, [1, 1], record=record)
    for names in "bn, tent (lr 1, batch_size 8)", ["bn", "tent"]:
        assert [name[:2] for name in legend(plot("out", learners=names).axes[0])] == ["bn", "te"]
    with pytest.raises(InputError, match="did you mean 'source'"):
        plot("out", learners="sorce")


def test_each_round_of_a_repeating_stream_is_one_point():
    make_up("out", "mine", [1, 3, 3, 5, 8, 8], sizes=[100] * 6)
    assert curves(plot("out", by="round").axes[0]) == {"mine": [[1, 20], [2, 40], [3, 80]]}


def test_rounds_need_segments_that_recur():
    make_up("once", "mine", [1, 3])
    with pytest.raises(InputError, match="segments recur"):
        plot("once", by="round")


def test_each_learner_is_one_point_of_cost_and_error():
    make_up("out", "source", [5, 7], seconds=0.1)
    make_up("out", "mine", [1, 3], seconds=0.8)
    assert curves(plot("out", by="cost").axes[0]) == {"source": [[1, 60]], "mine": [[8, 20]]}


def test_probe_errors_are_drawn_at_their_positions():
    probes = [
        {"position": at, "step": at // 100, "domain": "clean", "label": 0, "prediction": n // right}
        for at, right in {0: 9, 1200: 6}.items()
        for n in range(10)
    ]
    make_up("out", "mine", [1, 1], probes=probes)
    assert curves(plot("out", probes=True).axes[0]) == {"mine": [[0, 10], [1200, 40]]}


def test_runs_without_probes_are_told_to_add_them():
    make_up("none", "mine", [1, 1])
    with pytest.raises(InputError, match="add `probes`"):
        plot("none", probes=True)


def test_accuracy_against_a_swept_setting():
    make_up("out", "source", [5, 5])
    for lr, errors in ("1e-2", 4), ("1e-4", 3), ("1e-3", 1):
        make_up("out", f"tent (lr {lr})", [errors] * 2, record={"sweep": {"learners.tent.lr": lr}})
    for key in "lr", "learners.tent.lr":
        (axes,) = plot("out", by=key).axes
        assert curves(axes) == {
            "tent": [[1e-4, 70], [1e-3, 90], [1e-2, 60]],
            "source": [[1e-4, 50], [1e-2, 50]],
        }
    assert axes.get_xscale() == "log"
    with pytest.raises(InputError, match="unknown setting 'momentum'"):
        plot("out", by="momentum")


def test_diagnostics_against_the_step():
    steps = {"loss": [None, *range(11)], "clean_correct": [50] * 12, "noisy_correct": [20] * 12}
    make_up("out", "mine", [1, 7], steps=steps)
    figure = plot("out", diagnostic="accuracy,pseudo-label accuracy,loss", window=600)
    assert [curves(axes)["mine"] for axes in figure.axes] == [
        [[5, 90], [11, 70]],
        [[5, 70], [11, 70]],
        [[5, 2], [11, 7.5]],
    ]
    with pytest.raises(InputError, match="did you mean 'loss'"):
        plot("out", diagnostic="los")


def test_diagnostics_of_an_offline_run_are_against_the_epoch(scenario):
    results = streamtta.run(scenario | {"learners": [CNG], "epochs": 2}, "out", progress=False)
    accuracy, loss = plot("out", diagnostic=["accuracy", "loss_diversity"]).axes
    assert (accuracy.get_xlabel(), loss.get_xlabel()) == ("epoch", "epoch")
    last = results.predictions()
    right = np.mean(last["label"].to_numpy() == last["prediction"].to_numpy())
    assert curves(accuracy)["cng-sfda"][1] == pytest.approx([2, 100 * right])
    # The segments have 5 and 4 steps in each of three passes.
    first = results.steps().take([*range(5), *range(15, 19)]).select(["loss_diversity", "samples"])
    expected = np.average(first.drop_null()[0], weights=first.drop_null()[1])
    assert curves(loss)["cng-sfda"][0] == pytest.approx([1, expected], abs=1e-5)


def test_a_curve_leaves_out_samples_without_a_label():
    make_up("out", "mine", [2, 9], unlabelled=range(1000, 1200))
    (axes,) = plot("out", window=100).axes
    assert legend(axes) == ["mine: 20.0%"]
    assert axes.lines[0].get_xydata()[-1].tolist() == [1000, 20]
    assert "200 have no label" in axes.get_xlabel()


def test_without_labels_the_plot_shows_what_needs_none():
    make_up("none", "mine", [2, 9], unlabelled=range(1200))
    assert [axes.get_ylabel().split(",")[0] for axes in plot("none").axes] == [
        "confidence",
        "commonest class",
    ]
