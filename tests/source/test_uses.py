"""What the source says becomes of a value that was read from JAX."""

import pytest

from jaxscope.model.findings import Span
from jaxscope.source import uses

READ = "np.asarray(m)"


def fate(source, other_keys=()):
    text = source.replace("READ", READ)
    number, line = next((n, s) for n, s in enumerate(text.split("\n"), 1) if READ in s)
    span = Span("main.py", number, line.index(READ), number, line.index(READ) + len(READ))
    found = uses.of_operand(text, span, "<module>", set(other_keys))
    return found and (found.skipped_by or "left")


@pytest.mark.parametrize(
    "source",
    [
        "print(np.nanmean(READ))",
        "a, rows = 0, []\nrows.append(100 * READ)\nprint(np.nanmean(np.stack(rows)), len(rows))",
        "def get():\n    return READ\ndef show(v):\n    print(np.nanmean(v))\nshow(get())",
        "h = defaultdict(list)\nh['r'].append(READ)\nprint(h['loss'], np.nanmean(h['r']))",
        "x = READ\nprint({k: np.nanmean(v) for k, v in x.items()})",
        "class A:\n  def f(s):\n    s.h = []\n    s.h.append(READ)\n    print(np.nanmean(s.h))",
    ],
)
def test_it_reaches_only_nanmean(source):
    assert fate(source) == "`np.nanmean`"


@pytest.mark.parametrize(
    "use",
    [
        "x[~np.isnan(x)].mean()",
        "np.where(np.isnan(x), 0, x)",
        "np.where(np.isfinite(x), x, 0)",
        "[v * 2 for v in x if not math.isnan(v)]",
    ],
)
def test_it_is_filtered(use):
    assert fate(f"x = READ\nprint({use})") == "a filter for NaNs"


def test_it_is_left_in_a_dict():
    assert fate("x = READ\nprint(x['loss'])", other_keys=["loss"]) == "left"
    assert fate("x = READ\nprint(x['f1'])", other_keys=["loss"]) is None


@pytest.mark.parametrize(
    "source",
    [
        "READ",
        "x = READ\nprint(np.nanmean(x), x.mean())",
        "x = READ\nprint(x[np.isnan(x)])",
        "x = READ\nprint(x[np.isfinite(other)])",
        "x = READ\nprint(np.where(np.isnan(x), x, 0))",
        "x = READ\nassert not [i for i, v in enumerate(x) if np.isnan(v)]",
        "def log(history):\n    history['loss'].append(READ)",
        "wandb.summary.update({'loss': READ})",
        "logger = Logger()\nlogger.update(loss=READ)",
        "h = {}\nlog = h\nlog['loss'] = READ\nprint(h)",
        "self.metrics = {'loss': READ}\nself.metrics['x'] = 1",
        "def metrics():\n    return {'loss': READ}",
    ],
)
def test_any_other_use_counts(source):
    assert fate(source) is None


@pytest.mark.parametrize(
    ("line", "is_skipped"),
    [
        ("print('mean', np.nanmean(np.asarray(evaluate(x))))", True),
        ("rows.append(jax.device_get(evaluate(x)))", True),
        ("print(x, np.nanmean(x))", False),
        ("print(float(x), np.nanmean(x))", False),
    ],
)
def test_with_only_a_line_to_go_by(line, is_skipped):
    text = f"rows = []\n{line}\nprint(np.nanmean(rows))"
    assert bool(uses.of_operand(text, Span("main.py", 2), "<module>", set())) == is_skipped
