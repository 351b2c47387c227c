"""Gradients that are exactly zero, with the line where they stop."""

import jax
import jax.numpy as jnp

from graph.graphs import graph_of, node, text_of
from jaxscope.drawing.scene import Scene


def test_a_node_before_round_says_where_its_gradient_stops():
    def loss(params, x):
        latent = x @ params["encoder"]
        code = jnp.round(latent)
        size = jnp.abs(latent).sum()
        return code @ params["decoder"], size

    params = {"encoder": jnp.ones((3, 2)), "decoder": jnp.ones(2), "spare": jnp.ones(2)}
    graph = graph_of(jax.grad(loss, has_aux=True), params, jnp.ones(3))
    stops = {n.name: n.stop.message for n in graph.nodes if n.stop}
    assert stops == {
        "latent": "it stops at `round`",
        "params['encoder']": "it stops at `round`",
        "params['spare']": "the loss does not use it",
    }
    latent, scene = node(graph, "latent"), Scene(graph)
    assert text_of(graph, latent.stop) == "code = jnp.round(latent)"
    caption = scene.boxes[scene.box_of(latent.id)].looks[0][0]
    assert caption == f"μ 3  ∇ 0, stops at test_zeros.py:{latent.stop.span.line}"


def test_an_argument_that_the_loss_passes_over():
    def step(w):
        def loss(p):
            return jnp.sum(w**2)

        return jax.grad(loss)(w)

    graph = graph_of(step, jnp.ones(3))
    (stop,) = (n.stop for n in graph.nodes if n.stop)
    assert "outer variable" in stop.message and text_of(graph, stop) == "return jnp.sum(w**2)"
