"""The metrics of the search, the confidence in its bound, and what it says of a bad result."""

from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import pytest
from models.toy import Toy, error, mlp, normal, stock
from models.verbs import quantize

from ensue.errors import Mistake
from ensue.models import formats, latency
from ensue.models.confidence import Losses
from ensue.models.options import FunctionInFile, Preprocessing
from ensue.models.samples.feeds import Samples


def losses(values):
    values = np.reshape(values, (-1, 1)).astype(float)
    return Losses(values, np.ones_like(values))


def test_the_bound_on_counts_is_that_of_clopper_and_pearson():
    assert losses([0] * 100).upper_bound(np.ones(1), 0.95) == pytest.approx(0.0295, rel=0.08)
    assert losses([1] * 5 + [0] * 95).upper_bound(np.ones(1), 0.95) == pytest.approx(0.1023, rel=0.05)


def test_the_bound_holds_on_skewed_losses_as_often_as_it_says():
    random = np.random.default_rng(0)
    draws = [random.lognormal(sigma=1.5, size=40) for _ in range(60)]
    missed = [losses(one).upper_bound(2 * one.max(keepdims=True), 0.95) < np.exp(1.5**2 / 2) for one in draws]
    assert sum(missed) <= 5


def test_fixed_offsets_do_not_hide_the_loss_of_all_the_signal(tmp_path):
    toy, x = Toy(), normal(40, 8)
    hidden = toy.dense("hidden", toy.input("x", [1, 8]), 8)
    points = toy.dense("points", hidden, 16, weights=toy.weights(16, 8) / 100, bias=np.arange(16) * 17)
    model = toy.save(tmp_path / "m.tflite", points)

    plain = quantize(model, x, report=True)
    searched = quantize(model, x, max_error=0.01, report=True)

    assert plain["error"] > 1 and any("useless" in warning for warning in plain["warnings"])
    assert [layer["name"] for layer in searched["float_layers"]] == ["points"]
    assert error(model, tmp_path / "int8.tflite", normal(40, 8, seed=3)) < 0.01


def test_outputs_that_never_vary_give_no_error_and_no_search(tmp_path):
    model, x = mlp(tmp_path / "m.tflite"), np.ones((10, 16))
    assert quantize(model, x, report=True)["error"] is None
    with pytest.raises(Mistake, match="same outputs on all samples"):
        quantize(model, x, max_error=0.1)


def largest_gap(exact, rough):
    return np.abs(exact - rough).max()


@pytest.mark.parametrize(
    "metric, definition",
    [
        ("top1", lambda a, b: a.argmax() != b.argmax()),
        ("cosine", lambda a, b: 1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b)),
        (largest_gap, largest_gap),
    ],
)
def test_a_metric_is_measured_as_defined_and_its_bound_holds_on_unseen_samples(tmp_path, metric, definition):
    model, x = mlp(tmp_path / "m.tflite", outlier=300, depth=6), normal(400, 16)

    def measured(samples):
        (exact,), (rough,) = stock(model, samples), stock(tmp_path / "int8.tflite", samples)
        return np.mean(list(map(definition, exact, rough)))

    plain = quantize(model, x, metric=metric, report=True)["error"]
    assert plain == pytest.approx(measured(x[:64]), rel=1e-3)
    report = quantize(model, x, metric=metric, max_error=plain / 3, report=True)
    assert report["bound"]["met"] and measured(normal(200, 16, seed=4)) < plain / 3


def test_the_samples_that_are_asked_for_are_enough(tmp_path):
    model, x = mlp(tmp_path / "m.tflite", depth=1), np.tile(normal(5, 16), (1000, 1))
    few = quantize(model, x[:40], metric="top1", max_error=0.02, report=True)
    assert few["error"] == 0 and not few["bound"]["met"]
    needed = 40 + few["bound"]["more_samples"]
    assert quantize(model, x[:needed], metric="top1", max_error=0.02, report=True)["bound"]["met"]
    assert not quantize(model, x[: needed // 2], metric="top1", max_error=0.02, report=True)["bound"]["met"]


def test_a_metric_that_cannot_be_used_is_named(tmp_path):
    model, x = mlp(tmp_path / "m.tflite"), normal(8, 16)
    (tmp_path / "mine.py").write_text("def gap(exact, rough):\n    return exact - rough\n")
    with pytest.raises(Mistake, match="mine.py has no function 'gop'"):
        quantize(model, x, metric=FunctionInFile(tmp_path / "mine.py", "gop"))
    with pytest.raises(Mistake, match="(?s)metric gap returned .* one sample's error"):
        quantize(model, x, metric=FunctionInFile(tmp_path / "mine.py", "gap"))


def test_a_result_that_is_larger_says_so(tmp_path):
    toy = Toy()
    model = toy.save(tmp_path / "m.tflite", toy.dense("y", toy.input("x", [1, 2]), 2))
    assert any("is larger" in warning for warning in quantize(model, normal(8, 2), report=True)["warnings"])
    assert quantize(mlp(model), normal(8, 16), report=True)["warnings"] == []


@pytest.mark.parametrize("factor, warned", [(4, True), (1.05, False)])
def test_a_result_that_is_slower_says_so(tmp_path, monkeypatch, factor, warned):
    model, x = mlp(tmp_path / "m.tflite"), normal(8, 16)
    report = quantize(model, x, report=True)
    # The clock is read once for the deadline, then before and after each model's run. Five rounds come first.
    readings = accumulate([0, *[0, 1, 0, factor] * 5, 9])
    monkeypatch.setattr(latency, "time", SimpleNamespace(perf_counter=lambda: next(readings)))

    samples = Samples(x, formats.load(model), Preprocessing())
    latency.add_latency(report, samples, formats.load(tmp_path / "int8.tflite"), None)

    assert (report["float_seconds"], report["seconds"]) == pytest.approx((1, factor))
    assert any("4.0 times as long" in warning for warning in report["warnings"]) == warned
