"""Modules that nothing calls, and functions that need their caller's axis."""

import pytest

MODELS = """
    import dataclasses, equinox as eqx
    from flax import linen as nn, nnx
    @dataclasses.dataclass
    class Config:
        vocab: int = 1000
        dim: int = 48
        heads: int = 6
    class Attention(nn.Module):
        config: Config
        def setup(self):
            self.qkv = nn.Dense(3 * self.config.dim, use_bias=False)
        def __call__(self, x):
            batch, length, width = x.shape
            heads = self.qkv(x).reshape(batch, length, self.config.heads, -1)
            return x + nn.dot_product_attention(*jnp.split(heads, 3, -1)).reshape(x.shape)
    class Language(nnx.Module):
        def __init__(self, cfg, rngs):
            self.embed = nnx.Embed(cfg.vocab, cfg.dim, rngs=rngs)
            self.drop = nnx.Dropout(0.1, rngs=rngs)
        def __call__(self, tokens):
            return self.embed.attend(self.drop(self.embed(tokens)))
    class Digits(eqx.Module):
        layers: list
        def __init__(self, key):
            self.layers = [eqx.nn.Conv2d(1, 3, 5, key=key), jnp.ravel, eqx.nn.Linear(1728, 10, key=key)]
        def __call__(self, image):
            for layer in self.layers:
                image = layer(image)
            return image
    def loss(model: Language, tokens):
        return model(tokens).mean()
"""


@pytest.mark.parametrize(
    ("name", "last", "result"),
    [
        ("Attention.__call__", "x: f32[4,4,48]", "f32[4,4,48]"),
        ("Language.__call__", "tokens: i32[4]", "f32[4,1000]"),
        ("Digits.__call__", "image: f32[1,28,28]", "f32[10]"),
        ("loss", "tokens: i32[4]", "f32[]"),
    ],
)
def test_a_module_is_built_from_its_config_and_given_what_its_layers_demand(
    trace, name, last, result
):
    answer = trace(MODELS, name)
    assert (answer.failure, answer.arguments[-1].spelling, answer.result) == (None, last, result)
    assert {argument.origin for argument in answer.arguments} == {"guess"}
    assert "erf_inv" not in answer.text, "the making of its weights is no part of it"


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Attention.setup", {"params.qkv.kernel": 48 * 144}),
        ("Language.__init__", {"embed.embedding": 48_000}),
        (
            "Digits.__init__",
            {
                "layers[0].weight": 75,
                "layers[0].bias": 3,
                "layers[2].weight": 17_280,
                "layers[2].bias": 10,
            },
        ),
    ],
)
def test_a_constructor_gives_its_parameters(trace, name, sizes):
    found = trace(MODELS, name, ir="preview").parameters
    assert {each.path: (each.size, each.bytes) for each in found} == {
        p: (n, 4 * n) for p, n in sizes.items()
    }


@pytest.mark.parametrize(
    ("caller", "result", "origin"),
    [
        ("jax.vmap(f, axis_name='i')(jnp.ones((5, 3)))", "f32[5,3]", "call"),
        ("jax.pmap(f, 'i')(jnp.ones((6, 3)))", "f32[6,3]", "call"),
        (
            "mesh, spec = jax.make_mesh((8,), ('i',)), jax.sharding.PartitionSpec('i')\n"
            "jax.shard_map(f, mesh=mesh, in_specs=spec, out_specs=spec)(jnp.ones(16))",
            "f32[8,2]",
            "call",
        ),
        ("", "f32[4,4]", "guess"),
    ],
)
def test_a_named_axis_is_that_of_the_caller(trace, caller, result, origin):
    answer = trace(f"def f(x):\n    return jax.lax.all_gather(x, 'i')\n{caller}\n")
    assert (answer.result, {argument.origin for argument in answer.arguments}) == (result, {origin})


def test_arguments_are_followed_through_scan_and_vmap_in_main(trace):
    answer = trace("""
        def f(h, x):
            return h + x.sum(), None
        def main():
            jax.vmap(lambda xs: jax.lax.scan(f, jnp.zeros(7), xs))(jnp.ones((2, 5, 3)))
    """)
    assert [(a.spelling, a.origin) for a in answer.arguments] == [
        ("h: f32[7]", "call"),
        ("x: f32[3]", "call"),
    ]
