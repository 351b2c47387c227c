"""Replaying the models and states of real libraries, and sharded calls."""

import pytest

from replay.scenarios import Edit, check, replay_all

PROGRAM = """
    import equinox as eqx, flax.linen as nn, optax
    from flax import nnx
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    print("the script ran")
    x = jnp.zeros((2, 2))

    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.Dense(2)(x)
            return jnp.sqrt(h).sum()

    def main():
        model, optimiser = Linen(), optax.adam(0.1)

        @jax.jit
        def step(params, state, x):
            updates, state = optimiser.update(jax.grad(model.apply)(params, x), state)
            return optax.apply_updates(params, updates), state

        params = jax.jit(model.init)(jax.random.key(0), x)
        print(step(params, optimiser.init(params), x)[0])

    main()

    tuned = optax.adam(0.1, eps=0.0)
    print(jax.jit(lambda x, state: tuned.update(x, state)[0])(x, tuned.init(x)))

    class Equinox(eqx.Module):
        weight: jax.Array
        name: str = eqx.field(static=True)

        def __init__(self):
            self.weight, self.name = -jnp.ones(2), "model"

        def __call__(self, x):
            return jnp.log(x + self.weight)

    print(eqx.filter_jit(Equinox())(x))

    class Nnx(nnx.Module):
        def __init__(self):
            self.shift = nnx.Param(jnp.ones(2))

        def __call__(self, x):
            return jnp.log2(x + self.shift.value)

    @nnx.jit
    def advance(model, x):
        model.shift.value = model.shift.value - 0.75
        return model(x)

    model = Nnx()
    for _ in range(2):
        print(advance(model, x))

    mesh = Mesh(np.array(jax.devices()), ("data",))

    def local(x):
        return lax.psum(jnp.log10(x - 1), "data")

    spread = jax.device_put(x, NamedSharding(mesh, P("data")))
    print(jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P()))(spread))
    print(jax.pmap(lambda x: jnp.arccos(x + 2))(x))

    def ahead(x):
        return jnp.arcsin(x + 3)

    print(jax.jit(ahead).lower(x).compile()(x))
"""

EDITS = {
    "linen with Optax": Edit("sqrt", {"sqrt(h)": "sqrt(h + 1)"}, "gone"),
    "a linen initialiser": Edit(
        "sqrt", {"Dense(2)": "Dense(2, bias_init=nn.initializers.ones)"}, "unknown", "initial state"
    ),
    "another optimiser": Edit("sqrt", {"adam(0.1)": "sgd(0.1)"}, "unknown", "may also change"),
    "an option of the optimiser": Edit("tuned.update", {"eps=0.0": "eps=1e-8"}, "gone"),
    "Equinox": Edit("x + self.weight", {"x + self.weight": "x - self.weight"}, "gone"),
    "an Equinox initialiser": Edit(
        "x + self.weight", {"-jnp.ones(2)": "jnp.ones(2)"}, "unknown", "initial state"
    ),
    "NNX": Edit("log2", {"log2(x + ": "log2(1 + x + "}, "gone", "call 2"),
    "shard_map": Edit("log10", {"x - 1": "x + 1"}, "gone"),
    "pmap": Edit("arccos", {"x + 2": "x"}, "gone"),
    "ahead of time": Edit("arcsin", {"x + 3": "x"}, "gone"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, libraries = tmp_path_factory.mktemp("libraries"), ("equinox", "flax.nnx", "optax")
    return replay_all(folder, PROGRAM, EDITS, libraries=libraries, devices=2)


@pytest.mark.parametrize("name", EDITS)
def test_verdict(results, name):
    check(results[name], EDITS[name])
