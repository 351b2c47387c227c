"""What a run records for its timelines. Each program's numbers follow from the step.

So their weights count steps, and a loss of them does climb.
"""

import math

import pytest

from jaxscope.engine.history.thinning import coarse_to_fine, least_missed
from jaxscope.engine.taps.layout import LEAD_UP_STEPS, STEPS
from jaxscope.model.store import Store
from jaxscope.model.tracks import Track
from programs import check, check_unchanged

HEALTHY = """
    import functools
    def loss(params, batch):  # jaxscope: ignore[divergence]
        scaled = params["w"] * batch
        return jnp.sum(scaled**2) / 2 + 3 * params["b"]
    def train(params, batch, key):
        grads = jax.grad(loss)(params, batch)
        noise = 0 * jax.random.normal(key)
        return {"w": params["w"] + 1 + 0 * grads["w"], "b": params["b"] + noise}
    @jax.jit
    def keeping(params, batch, key):
        return train(params, batch, key)
    @functools.partial(jax.jit, donate_argnums=0)
    def donating(params, batch, key):
        return train(params, batch, key)
    for step, count in ((keeping, 5000), (donating, 300)):
        params, batch = {"w": jnp.ones(4), "b": jnp.ones(())}, np.empty(4, np.float32)
        for t in range(1, count + 1):
            batch[:] = t % 3 + 1
            params = jax.block_until_ready(step(params, batch, jax.random.key(t)))
        print(params)

    def eager(w):
        squares = w**2
        return squares.sum()
    @jax.jit
    def inner(w):
        cubes = w**3
        return cubes.sum()
    for t in range(1, 21):
        print(jax.grad(eager)(jnp.full(4, float(t))), jax.grad(inner)(jnp.full(4, float(t))))
"""


def tracks_of(folder):
    store = Store(folder)
    return {t.function: Track(t) for t in store.read(store.paths()[0]).timelines}


def norms(track, function, name, is_gradient=False):
    (row,) = [
        row
        for series, row in track.rows
        if (series.function, series.name + series.path) == (function, name)
        if series.is_gradient == is_gradient
    ]
    return {step: summary.norm for step, summary in zip(track.steps, row) if summary}


def assert_follows(found, formula, at_least):
    assert len(found) >= at_least
    assert found == pytest.approx({step: formula(step) for step in found}, rel=1e-3)


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    assert "timelines" not in check_unchanged(folder, HEALTHY).report
    return tracks_of(folder)


@pytest.mark.parametrize(("function", "count"), [("keeping", 5000), ("donating", 300)])
def test_each_sample_has_its_own_steps_numbers(healthy, function, count):
    track = healthy[function]
    assert (track.steps[0], track.steps[-1]) == (1, count)
    assert len(track.steps) <= STEPS
    assert_follows(norms(track, "loss", "scaled"), lambda t: 2 * t * (t % 3 + 1), 8)
    weights = norms(track, "loss", "params['w']", is_gradient=True)
    assert_follows(weights, lambda t: 2 * t * (t % 3 + 1) ** 2, 8)
    assert_follows(norms(track, "loss", "params['b']", is_gradient=True), lambda t: 3, 8)


def test_eager_gradients_and_split_passes_have_one_timeline_each(healthy):
    assert_follows(norms(healthy["eager"], "eager", "squares"), lambda t: 2 * t**2, 13)
    assert_follows(norms(healthy["eager"], "eager", "w", is_gradient=True), lambda t: 4 * t, 13)
    assert_follows(norms(healthy["inner"], "inner", "cubes"), lambda t: 2 * t**3, 2)
    assert_follows(norms(healthy["inner"], "inner", "w", is_gradient=True), lambda t: 6 * t**2, 2)


def test_every_step_before_a_fault_is_kept_however_long_the_run_goes_on(tmp_path):
    check(
        tmp_path,
        """
        import functools
        @functools.partial(jax.jit, donate_argnums=0)
        def step(w):
            room = 1999.5 - w
            return w + 1 + 0 * jnp.log(room)  # expect: nan
        w = jnp.ones(())
        for t in range(1, 10_000):
            w = step(w)
        print(w)
        """,
    )
    track = tracks_of(tmp_path)["step"]
    room = {t: norm for t, norm in norms(track, "step", "room").items() if t < 2000}
    assert_follows(room, lambda t: 1999.5 - t, LEAD_UP_STEPS)
    assert set(range(2000 - LEAD_UP_STEPS, 2001)) <= set(track.steps)
    assert sum(t < 1500 for t in room) >= 8
    assert sum(t >= 2000 for t in track.steps) <= STEPS // 3


def test_a_spike_between_samples_is_found_by_the_mark_that_it_leaves(tmp_path):
    outcome = check(
        tmp_path,
        """
        def loss(w, x):
            offset = w - lax.stop_gradient(w) + x * jnp.array([1.0, 0, 0])
            unit = offset * lax.rsqrt(jnp.sum(offset**2))  # expect: blowup
            return unit.sum()
        step = jax.jit(lambda w, x: w - 1e-3 * jax.grad(loss)(w, x))
        w = jnp.ones(3)
        for t in range(1, 1400):
            w = step(w, np.float32(1e-12 if t == 1170 else 1))
        """,
    )
    assert outcome.findings[0]["moment"]["call"] == 1170
    gradient = norms(tracks_of(tmp_path)["<lambda>"], "loss", "w", is_gradient=True)
    assert max(gradient, key=gradient.get) == 1170


def test_a_state_too_large_to_set_aside_is_sampled_from_the_ledgers_copy(tmp_path):
    check(
        tmp_path,
        """
        import time
        @jax.jit
        def step(w):
            return w + 1
        w = jnp.ones(2**18)
        for _ in range(300):
            w = step(w)
            time.sleep(0.01)
        """,
        settings="hold-megabytes = 1",
    )
    assert_follows(norms(tracks_of(tmp_path)["step"], "step", "w"), lambda t: 512 * t, 4)


def test_costly_samples_are_spread_over_a_short_run(tmp_path):
    check(
        tmp_path,
        """
        import time
        @jax.jit
        def step(t, large, data):
            return t + 1, large + data[0]
        t, large, data = jnp.ones(()), jnp.zeros(2**20), jnp.zeros(2**20)
        for _ in range(300):
            t, large = step(t, large, data)
            time.sleep(0.003)
        """,
    )
    found = norms(tracks_of(tmp_path)["step"], "step", "t")
    assert_follows(found, lambda t: t, 5)
    assert any(50 < t < 300 for t in found)


def test_thinning_covers_the_whole_run_and_favours_its_end():
    kept = []
    for step in range(1, 5001):
        kept.append(step)
        if len(kept) > 50:
            kept.remove(least_missed(kept))
    gaps = [later - earlier for earlier, later in zip(kept, kept[1:])]  # noqa: RUF007
    assert (kept[0], kept[-1]) == (1, 5000)
    assert max(gaps) < 5000 / 12
    assert gaps[-2] < max(gaps) / 8


def test_any_beginning_of_the_examining_order_is_spread_out():
    order = coarse_to_fine(90)
    assert sorted(order) == list(range(90))
    for count in (4, 11, 30):
        chosen = [-1, *sorted(order[:count]), 90]
        assert max(b - a for a, b in zip(chosen, chosen[1:])) <= math.ceil(2 * 90 / count)  # noqa: RUF007
