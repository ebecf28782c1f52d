import matplotlib.pyplot as plt
import pytest

from qgrad import SettingError
from qgrad.analysis import load_history, load_runs, load_sites, plot_curves, plot_exponents, plot_pareto, plot_sites


def losses(*values):
    return [{"step": step, "epoch": (step + 1) // 2, "train/loss": value} for step, value in enumerate(values, 1)]


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def points(line):
    return [tuple(point) for point in line.get_xydata().tolist()]


def test_a_curve_is_the_mean_of_the_finished_runs_and_a_diverged_run_is_drawn_alone(add_run, tmp_path):
    add_run(rows=losses(4, 2, 1, 1), seed=0, name="a=1")
    add_run(rows=losses(6, 4, 3, 2), seed=1, name="a=1")
    add_run(status="diverged", rows=losses(5, 1e30, None), seed=2, name="a=1")
    figure = plot_curves(load_history(tmp_path))
    (axes,) = figure.axes
    alone, mean, cross = axes.lines
    assert points(mean) == [(1, 5), (2, 3), (3, 2), (4, 1.5)]
    assert points(alone) == [(1, 5), (2, 1e30)]
    assert {(1, 4), (1, 6), (4, 1), (4, 2)} <= set(map(tuple, axes.collections[0].get_paths()[0].vertices))
    assert points(cross) == [(2, axes.get_ylim()[1])]
    assert axes.get_ylim()[1] < 1e4  # the blow-up does not flatten the rest
    assert legend_of(figure)[0] == "a=1 (1 of 3 diverged)"


def test_curves_by_epoch_into_given_axes(add_run):
    figure, (_, axes) = plt.subplots(1, 2)
    assert plot_curves(load_history(add_run(rows=losses(4, 3, 2, 1))), x="epoch", ax=axes) is figure
    assert points(axes.lines[0]) == [(1, 3), (2, 1)]


def add_point(add_run, case, bits, val, test=0.0, score="accuracy", **others):
    figures = {"compression/ratio": 32 / bits, "val/loss": 1.0, f"val/{score}": val, f"test/{score}": test}
    add_run(figures, vars__case=case, **others)


def test_the_front_is_chosen_by_validation_even_where_the_test_score_is_drawn(add_run, tmp_path):
    add_point(add_run, "float", 32, val=0.9, test=0.99)  # no better than 8 bits
    add_point(add_run, "good8", 8, val=0.9, test=0.7)
    add_point(add_run, "lucky8", 8, val=0.8, test=0.95)
    add_point(add_run, "good4", 4, val=0.7, test=0.6)
    add_point(add_run, "fragile2", 2, val=0.95, test=0.95)
    add_point(add_run, "fragile2", 2, val=0.1, seed=1, status="diverged")
    add_point(add_run, "dead1", 1, val=0.99, status="diverged")
    runs = load_runs(tmp_path)
    assert points(plot_pareto(runs, y="test/accuracy").axes[0].lines[0]) == [(4, 0.6), (8, 0.7)]
    assert points(plot_pareto(runs, x="compression/ratio").axes[0].lines[0]) == [(8, 0.7), (4, 0.9)]
    figure = plot_pareto(runs)
    front, *marks = figure.axes[0].lines
    assert points(front) == [(4, 0.7), (8, 0.9)]
    assert [points(mark) for mark in marks if mark.get_markerfacecolor() == "white"] == [[(2, 0.95)]]
    assert legend_of(figure)[-1] == "not shown: vars.case=dead1 (1 of 1 diverged)"


def test_a_task_with_only_a_loss_has_a_front_that_falls(add_run, tmp_path):
    for case, (bits, loss) in enumerate([(2, 3.0), (4, 1.0), (8, 2.0), (16, 0.5)]):
        add_point(add_run, case, bits, loss, score="loss")
    (axes,) = plot_pareto(load_runs(tmp_path)).axes
    assert (axes.get_ylabel(), points(axes.lines[0])) == ("val/loss", [(2, 3), (4, 1), (16, 0.5)])


def test_language_models_are_judged_by_their_loss(add_run):
    runs = load_runs(add_run({"val/accuracy": 0.4, "val/loss": 2.0, "val/perplexity": 7.4}))
    assert plot_pareto(runs).axes[0].get_ylabel() == "val/loss"


def test_of_many_configs_only_the_front_is_named(add_run, tmp_path):
    for case in range(25):
        add_point(add_run, case, 8, val=case / 100)
    assert legend_of(plot_pareto(load_runs(tmp_path)))[1:] == ["vars.case=24", "24 more configs"]


def cells(axes, layers):
    roles = [label.get_text() for label in axes.get_xticklabels()]
    return {(layers[int(t.get_position()[1])], roles[int(t.get_position()[0])]): t.get_text() for t in axes.texts}


def test_the_map_has_the_worst_of_each_layer_and_role(add_run, tmp_path):
    moment = {"role": "optimizer_exp_avg", "tag": "optimizer_exp_avg"}
    sites = [
        {"path": "a.0", "role": "weight", "parameter": "weight", "tag": "weight", "sqnr_db": None},
        {"path": "a.0", "clipped": 0.25, "sqnr_db": None},
        {"path": "b", "tag": "activation_grad", "clipped": 1e-6, "sqnr_db": 12.0},
        {"path": "a.0.weight", "clipped": 0.02, **moment},
        {"path": "a.0.bias", "clipped": 0.03, **moment},
    ]
    add_run(sites=sites, seed=0)
    add_run(sites=[sites[2] | {"sqnr_db": 7.0}], seed=1)
    clipped, _, noise = plot_sites(load_sites(tmp_path)).axes
    layers = [label.get_text() for label in clipped.get_yticklabels()]
    places = [("a.0", "weight"), ("a.0", "output"), ("a.0", "exp_avg"), ("b", "output grad")]
    assert cells(clipped, layers) == dict(zip(places, ["0", "25", "3", "<.01"], strict=True))
    assert cells(noise, layers) == dict(zip(places, ["exact", "over-\nflow", "30", "7"], strict=True))


def test_users_text_is_drawn_as_it_is(add_run, tmp_path):
    """As a formula, this would not parse. A label that begins with an underscore would be hidden."""
    text = r"$\nosuch{x}$"
    for name in (f"_a={text}", "_a=${vars.f}"):
        figures = {"val/loss": 1.0, f"val/{text}": 1.0}
        add_run(figures, rows=[{"step": 1, **figures}], sites=[{"path": text}], name=name, saved=name)
    curves = plot_curves(load_history(tmp_path), f"val/{text}")
    for figure in (curves, plot_pareto(load_runs(tmp_path)), plot_sites(load_sites(tmp_path / "0"))):
        figure.canvas.draw()
    assert legend_of(curves) == [r"_a=\$\nosuch{x}\$", r"_a=\${vars.f}"]


def test_what_cannot_be_plotted_is_said(add_run, tmp_path):
    figures = {"val/loss": 1.0, "train/loss": 1.0}
    unmeasured = {"trainer__measure_every": 0, "codecs__saved__name": "int8"}
    first = add_run(figures, rows=losses(1), sites=[{}], saved="int8", **unmeasured)
    second = add_run(status="failed", sites=[{}], saved="int4")
    for draw, reason in [
        (lambda: plot_sites(load_sites(tmp_path)), "one config, and these sites are of 2: saved=int8; saved=int4"),
        (lambda: plot_sites(load_sites(first), "sqnr"), "Did you mean 'sqnr_db'"),
        (lambda: plot_curves(load_runs(first)), "the DataFrame of load_history"),
        (lambda: plot_curves(load_history(second)), "nothing to plot"),
        (lambda: plot_curves(load_history(first), "train/los"), "Did you mean 'train/loss'"),
        (lambda: plot_pareto(load_runs(first)), "sizes are not measured"),
        (lambda: plot_pareto(load_runs(first), "train/loss"), "chosen by validation"),
        (lambda: plot_pareto(load_runs(second)), "No run has finished"),
    ]:
        with pytest.raises(SettingError, match=reason):
            draw()
    assert plt.get_fignums() == []


def test_the_map_of_a_deep_model_stays_low_and_keeps_its_worst_cell(add_run):
    folder = add_run(sites=[{"path": f"fc{at}", "clipped": 0.37 * (at == 1234)} for at in range(2000)])
    figure = plot_sites(load_sites(folder), "clipped")
    (axes,) = figure.axes
    rows = dict(zip((label.get_text() for label in axes.get_yticklabels()), axes.texts, strict=True))
    assert figure.get_figheight() < 40 and "up to 17 layers" in figure.get_supxlabel()
    assert [row for row, cell in rows.items() if cell.get_text() == "37"] == ["fc1224 … fc1240"]


def test_legends_are_in_numerical_order(add_run, tmp_path):
    names = ["f=q-3.11", "f=q4.4", "f=q4.12", "f=q10.2", "lr=5e-05", "lr=0.05", "lr=0.1", "lr=2", "lr=10"]
    for name in sorted(names):
        add_run(rows=[{"step": 1, "train/loss": 1.0}], name=name, vars__case=name)
    assert legend_of(plot_curves(load_history(tmp_path))) == names


def test_a_difference_is_from_the_baselines_run_with_the_same_seed(add_run, tmp_path):
    for bits, seed, losses in [(32, 0, (1, 2)), (32, 1, (3, 6)), (8, 0, (2, 2, 9)), (8, 2, (5, 5, 9))]:
        rows = [{"step": step, "train/loss": loss} for step, loss in enumerate(losses, 1)]
        add_run(rows=rows, vars__bits=bits, seed=seed)
    history = load_history(tmp_path)
    for baseline in ("vars.bits=32", {"vars.bits": 32}):
        figure = plot_curves(history, baseline=baseline)
        # Seed 0 is above its twin by 1 and 0. Seed 2 has none, and is above the mean by 3 and 1.
        assert points(figure.axes[0].lines[0]) == [(1, 2), (2, 0.5)]
    assert legend_of(figure) == ["baseline: vars.bits=32", "vars.bits=8"]
    with pytest.raises(SettingError, match="fits 0 configs"):
        plot_curves(history, baseline="vars.bits=16")


def test_exponents_over_time_with_the_formats_range(add_run, tmp_path):
    site = {"smallest": 1 / 16, "largest": 8.0, "is_scaled": False, "first_exponent": -2}
    by_step = {1: [site | {"exponent_counts": [1, 3]}], 11: [site | {"exponent_counts": [0, 1, 1]}, {"path": "other"}]}
    add_run(by_step=by_step, sites=[site])
    sites = load_sites(tmp_path, by_step=True)
    panel = plot_exponents(sites, path="fc").axes[0]
    assert panel.collections[0].get_array().filled(0).tolist() == [[0.25, 0], [0.75, 0.5], [0, 0.5]]
    assert list(panel.collections[0].get_coordinates()[:, 0, 1]) == [-2, -1, 0, 1]
    assert [list(line.get_data().values) for line in panel.patches] == [[0, 0], [3, 3], [-4, -4]]
    for frame, path, reason in [
        (sites, "fd", "No site that is left has 'fd'"),
        (load_sites(tmp_path), None, "by_step"),
    ]:
        with pytest.raises(SettingError, match=reason):
            plot_exponents(frame, path)
