"""Gradients through everything that the chain rule alone would get wrong."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from graph.graphs import assert_summarises, edge, graph_of, node, text_of
from jaxscope.engine.graph import backward
from jaxscope.engine.ir.program import CannotExamine

X = np.array([0.5, -1.0, 2.0], np.float32)


@jax.custom_vjp
def clipped(x, limit):
    return x


clipped.defvjp(lambda x, limit: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1), None))


def own_rules(x):
    # Neither root may meet a zero that JAX knows without computing it.
    limit = jnp.sqrt(x[0] - 0.5)
    frozen = lax.stop_gradient(jnp.sqrt(x[0] - 0.5) + x)
    return jnp.sum(3 * clipped(x, limit) + frozen * x + jnp.floor(limit))


def branches(x):
    y = lax.cond(x[0] > 0, lambda: jnp.sin(x), lambda: jnp.log(-x))
    low, high = jnp.split(jnp.sort(y), [1])
    return low.sum() + 2 * high.sum()


def loops(x):
    def outer(carry, scale):
        h, unused = carry
        h = lax.fori_loop(0, 2, lambda i, h: jnp.sin(h) * x + i, h)
        return (h * scale, unused + 1), h[0]

    (h, _), firsts = lax.scan(outer, (jnp.ones(3), 0), x, reverse=True)
    return h.sum() + jnp.sum(firsts * x)


def algebra(x):
    matrix = jnp.outer(x, x) + jnp.eye(3)
    noise = jax.random.normal(jax.random.key(0), (3,))
    solved = jnp.linalg.solve(matrix, noise)
    return solved.sum() + jnp.linalg.eigh(jnp.eye(2) * x[0])[0].sum() + jnp.abs(jnp.fft.fft(x))[1]


def inner_gradient(x):
    return jnp.sum(jax.grad(lambda y: jnp.sum(jnp.sin(y) * x))(x) ** 2)


def unused_carry(x):
    def step(carry, _):
        h, _ = carry
        return (h * x, jnp.linalg.norm(h - h)), None

    return lax.scan(step, (x, 0.0), length=2)[0][0].sum()


@pytest.mark.parametrize(
    "function", [own_rules, branches, loops, algebra, inner_gradient, unused_carry]
)
def test_the_gradient_is_the_one_that_jax_computes(function):
    graph = graph_of(jax.grad(function), X)
    assert_summarises(node(graph, "x", "input").grad, jax.jit(jax.grad(function))(X))
    assert not graph.invented


def test_a_branch_that_was_not_taken_has_no_numbers():
    graph = graph_of(branches, X)
    assert node(graph, "log").value is None
    assert graph.path.reason == "gradient"


def test_a_while_loop_whose_lanes_end_apart():
    def double(x):
        return lax.while_loop(lambda y: jnp.abs(y) < 3, lambda y: y * 2, x)

    graph = graph_of(lambda x: jax.vmap(double)(x), X)
    assert_summarises(node(graph, "x", "input").grad, [8, 4, 2])


def test_a_function_inside_a_step_has_the_real_data_and_cotangent():
    def layer(w, batch):
        return jnp.tanh(w * batch)

    def loss(w, batch):
        return 1024 * jnp.sum(layer(w, batch) ** 2), "aux"

    @jax.jit
    def step(w, raw):
        gradient, _ = jax.grad(loss, has_aux=True)(w, raw / 4)
        return w - gradient

    graph = graph_of(step, X, X + 1, focus=layer)
    hidden = np.tanh(X * (X + 1) / 4)
    assert_summarises(node(graph, "batch").value, (X + 1) / 4)
    assert node(graph, "batch").grad is None
    assert_summarises(node(graph, "tanh").grad, 2048 * hidden)
    assert graph.focus == node(graph, "tanh").group != 0


def test_a_function_that_the_call_does_not_differentiate_has_an_invented_cotangent():
    def scale(y):
        return y * y

    graph = graph_of(jax.jit(lambda x: jnp.exp(scale(x + 1))), X, focus=scale)
    assert_summarises(node(graph, "y").grad, 2 * (X + 1))
    assert graph.invented == ("cotangent",)


def test_of_several_executions_the_first_that_fails_is_drawn():
    def cell(total, x):
        return total + jnp.log(x), None

    graph = graph_of(lambda xs: lax.scan(cell, 0.0, xs)[0], X, focus=cell)
    assert (node(graph, "x").value.mean, graph.path.node) == (-1, node(graph, "log").id)


def test_a_rule_is_shown_by_the_graph_around_it():
    def bwd(x, g):
        return (g / x,)

    spike = jax.custom_vjp(lambda x: jnp.sign(x))
    spike.defvjp(lambda x: (spike(x), x), bwd)
    graph = graph_of(jax.grad(lambda x: 2 * spike(x)), 0.0, focus=bwd)
    assert graph.path.reason == "backward"
    assert graph.nodes[graph.path.node].text.endswith("(own rule)")


def shifted_root(x):
    shifted = x + 1
    return jax.nn.relu(jnp.sqrt(shifted))


root = jax.custom_vjp(shifted_root)
root.defvjp(lambda x: (root(x), None), lambda _, g: (7 * g,))


@pytest.mark.parametrize("focus", [None, shifted_root])
@pytest.mark.parametrize("transform", [jax.grad, jax.jit])
def test_inside_a_rule_are_values_and_across_it_is_its_gradient(transform, focus):
    # The chain rule would give an infinity, as one element's root is taken at 0.
    graph = graph_of(transform(lambda x: jnp.sum(root(x))), X, focus=focus)
    x, rule = node(graph, "x", "input"), node(graph, "shifted_root (own rule)")
    assert_summarises(x.grad, [7, 7, 7])
    assert_summarises(edge(graph, x, rule).partial, 7)
    assert graph.groups[rule.group].kind == "rule"
    inner = graph.nodes[x.id + 1 : rule.id]
    assert [n.primitive for n in inner] == ["add", "sqrt", "max", "custom_jvp_call"]
    for found, value in zip(inner, [X + 1, *[np.sqrt(X + 1)] * 3]):
        assert_summarises(found.value, value)
        assert found.grad is None
        touching = [e for e in graph.edges if found.id in (e.source, e.target)]
        assert {(e.partial, e.grad) for e in touching} == {(None, None)}
    assert (inner[0].name, text_of(graph, inner[0])) == ("shifted", "shifted = x + 1")


def test_a_nan_is_traced_to_the_primitive_inside_a_rule():
    graph = graph_of(lambda x: jnp.sum(root(x)), X - 1)
    assert (graph.path.reason, graph.path.node) == ("forward", node(graph, "sqrt").id)
    assert [n.primitive for n in graph.nodes if n.is_birth] == ["sqrt"]


def test_a_loop_inside_a_rule_and_a_rule_inside_a_loop():
    @jax.custom_jvp
    def halved(x):
        return lax.while_loop(lambda y: y > 1, lambda y: y / 2, x)

    halved.defjvp(lambda primals, tangents: (halved(*primals), 3 * tangents[0]))

    def function(x):
        return lax.scan(lambda y, _: (jax.nn.softplus(y), None), halved(x), length=2)[0]

    graph = graph_of(jax.grad(function), 6.0)
    assert_summarises(node(graph, "x", "input").grad, jax.grad(function)(6.0))
    assert [(r.value.mean, r.grad) for r in node(graph, "div(·, 2)").iterations] == [
        (half, None) for half in (3, 1.5, 0.75)
    ]
    found = [r.value.mean for r in node(graph, "log1p").iterations]
    assert found == pytest.approx(np.log1p(np.exp([-0.75, -np.logaddexp(0.75, 0)])), rel=1e-5)


def test_a_library_primitive_is_differentiated_by_its_rule():
    lineax = pytest.importorskip("lineax")

    def function(x):
        return lineax.linear_solve(lineax.MatrixLinearOperator(jnp.diag(x)), X * X).value.sum()

    assert_summarises(node(graph_of(function, X), "x", "input").grad, [-1, -1, -1])


def test_gradients_under_vmap_and_in_a_scan_of_steps():
    def loss(w, x):
        return jnp.sqrt(w * x)

    graph = graph_of(jax.vmap(jax.grad(loss)), np.float32([1, 4]), np.float32([1, 1]))
    assert_summarises(node(graph, "w").grad, [0.5, 0.25])

    def train(xs):
        return lax.scan(lambda w, x: (w + jax.grad(loss)(w, x), None), 1.0, xs)[0]

    graph = graph_of(train, np.float32([4, 0, 1]), focus=loss)
    assert "This is iteration 1 of the loop around it." in graph.notes
    assert node(graph, "w").value.mean == 2


def test_the_path_of_a_nan_leads_to_its_birth_and_not_to_a_mask():
    def forward(x):
        masked = jnp.where(x > 0, jnp.log(x), 0)
        born = jnp.sqrt(x)
        return jnp.sum(masked + born)

    graph = graph_of(forward, X)
    assert (graph.path.reason, graph.path.node) == ("forward", node(graph, "born").id)

    def at_zero(x):
        squared = jnp.sum((x - x) ** 2)
        return jnp.sqrt(squared) + 100 * x.sum()

    graph = graph_of(at_zero, X)
    root = node(graph, "sqrt")
    assert (graph.path.reason, graph.path.node) == ("backward", root.id)
    assert edge(graph, node(graph, "squared"), root).partial.inf == 1
    assert (graph.amplifiers[0].node, graph.amplifiers[0].gain) == (root.id, None)


def test_a_birth_is_on_the_line_that_a_report_names():
    def born_at(function, *args):
        graph = graph_of(function, *args)
        birth = graph.nodes[graph.path.node]
        assert [n for n in graph.nodes if n.is_birth] == [birth] and graph.path.reason == "forward"
        return text_of(graph, birth).partition(" ")[0], birth.primitive

    def masked_row(x, hide):
        scores = jnp.where(X > 100, x, -jnp.inf)
        probs = jax.nn.softmax(scores)
        weighed = probs * x
        return jnp.where(hide, 0, weighed).sum()

    assert born_at(masked_row, X, False) == born_at(masked_row, X, True) == ("probs", "sub")

    def hidden(x):
        root = jnp.sqrt(lax.stop_gradient(x) - 100)
        product = (root + 1) * x[::-1]
        return jnp.where(X > 100, product, 0).sum()

    assert born_at(hidden, X) == ("root", "sqrt")

    def missing(x, data):
        flipped = data[::-1]
        error = x - flipped
        return (error**2).sum()

    assert born_at(missing, X, np.float32([1, np.nan, 2])) == ("error", "sub")

    def carried(x, masks):
        def body(carry, mask):
            doubled = 2 * carry
            gap = doubled + mask - mask
            return gap, None

        return lax.scan(body, x.sum(), masks)[0]

    assert born_at(carried, X, np.float32([0, -np.inf, 0])) == ("gap", "sub")


def test_the_path_takes_the_largest_term():
    def function(x):
        small = jnp.sin(x)
        large = jnp.exp(x)
        return small + 10 * large

    graph = graph_of(function, 1.0)
    targets = [graph.nodes[graph.edges[index].target] for index in graph.path.edges]
    assert [target.primitive for target in targets] == ["exp", "mul", "add"]


@pytest.mark.parametrize("budget", [6000, 16])
def test_a_loop_that_explodes(budget, monkeypatch):
    monkeypatch.setattr(backward, "OPS_PER_LOOP", budget)

    def cell(h, _):
        grown = h * 3.0
        return grown / 2, None

    def function(start):
        return 50 * lax.scan(cell, start, length=40)[0]

    graph = graph_of(function, 1.0)
    (loop,) = [group.loop for group in graph.groups if group.loop]
    assert loop.norms == pytest.approx([50 * 1.5 ** (40 - i) for i in range(40)], rel=1e-4)
    assert len(loop.shown) == (40 if budget > 80 else 8)
    assert any("8 of 40 iterations" in note for note in graph.notes) == (budget < 80)
    grown = node(graph, "grown").iterations
    assert [r.value.mean for r in grown] == pytest.approx(
        [3 * 1.5**i for i in loop.shown], rel=1e-4
    )
    top = graph.amplifiers[0]
    assert (text_of(graph, top), top.passes) == ("grown = h * 3.0", 40)
    assert math.log(top.gain, 3) == pytest.approx(40, rel=1e-4)
    assert any(graph.edges[index].is_carried for index in graph.path.edges)


def test_a_python_loop_compounds_too():
    def function(h):
        for _ in range(50):
            h = h * 2.0
            h = h - 1.0
        return h * 100

    graph = graph_of(function, 1.0)
    top = graph.amplifiers[0]
    assert (text_of(graph, top), top.passes) == ("h = h * 2.0", 50)
    assert top.gain == pytest.approx(2.0**50)


def test_effects_do_not_fire(capfd):
    fired = []

    def function(x):
        jax.debug.print("x is {}", x)
        jax.experimental.io_callback(fired.append, None, x)
        return jnp.sin(x)

    assert node(graph_of(function, 1.0), "x").grad.mean == pytest.approx(math.cos(1))
    jax.effects_barrier()
    assert (fired, capfd.readouterr().out) == ([], "")
    with pytest.raises(CannotExamine, match="depends on a callback"):
        graph_of(lambda x: x * jax.experimental.io_callback(float, jnp.float32(0), x), 1.0)


def test_python_that_branches_on_values():
    def function(x):
        while x < 4:
            x = x * x
        return jnp.sin(x) if x > 100 else -x

    graph = graph_of(jax.grad(function), 1.5)
    assert node(graph, "x", "input").grad.mean == -4 * 1.5**3


def test_a_line_amplifies_even_if_another_use_gives_its_operands_more():
    def function(x, y):
        a = x * y
        b = 0.4 * a
        c = 0.4 * (x + y)
        return b + 10 * c

    graph = graph_of(function, 2.0, 3.0)
    gains = {text_of(graph, each): each.gain for each in graph.amplifiers}
    assert gains["a = x * y"] == pytest.approx(3)
    assert list(gains).index("a = x * y") < list(gains).index("b = 0.4 * a")
