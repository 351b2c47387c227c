"""What a graph's first view shows, and that the user's names stay text."""

import itertools
import json
import math
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from graph.graphs import graph_of
from jaxscope.drawing.layout import lay_out
from jaxscope.drawing.page import to_html
from jaxscope.drawing.scene import Scene
from jaxscope.drawing.svg import to_svg
from jaxscope.model.codec import encode

HOSTILE = '</script><img src=x onerror="alert(1)">&amp;{{script}}\x01'


def test_names_stay_text():
    def function(params):
        with jax.named_scope(HOSTILE):
            y = jnp.sin(params["<b>"])  # ]]></svg><script>
            z = jnp.cos(y)
        return z * 2

    graph = graph_of(function, {"<b>": 1.0})
    assert HOSTILE in {node["stack"] for node in json.loads(json.dumps(encode(graph)))["nodes"]}
    picture = ElementTree.fromstring(to_svg(graph))
    assert not {"b", "img", "script"} & {e.tag.rpartition("}")[2] for e in picture.iter()}
    assert "params['<b>']" in "".join(picture.itertext())
    page = to_html(graph)
    assert (page.count("<script"), page.count("</script"), page.count("<img")) == (2, 2, 0)
    assert not re.search(r"https?://(?!www\.w3\.org/2000/svg)", page)
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    assert any(HOSTILE in box.get("about", "") for box in data["boxes"])


def test_it_opens_at_the_variables_with_each_layer_as_one_box():
    def block(p, x):
        hidden = jnp.tanh(x * p["up"])
        gated = hidden * jnp.sin(hidden)
        return x + gated * p["down"]

    def model(layers, x):
        for p in layers:
            x = block(p, x)
        loss = jnp.square(x) + 1
        return loss

    scene = Scene(graph_of(model, [{"up": 0.5, "down": 0.25}] * 12, 1.0))
    assert scene.opened == {0}
    first, *blocks, last = (scene.boxes[child] for child in scene.boxes[0].children)
    assert (first.title, last.title) == ("x", "loss")
    assert [(box.title, box.code) for box in blocks] == [("x", "block(p, x)")] * 12
    inside = [scene.boxes[child].title for child in blocks[3].children]
    assert inside == ["x", "layers[3]['down']", "layers[3]['up']", "hidden", "gated", "return"]


def test_a_closed_group_has_the_gain_of_the_sum_of_its_terms():
    def function(x):
        y = jnp.sin(x) - 3 * x
        return y * 5

    scene = Scene(graph_of(function, 1.0))
    label = scene.boxes[0].links[0].looks[0][0]
    assert label == f"gain {math.cos(1) - 3:.3g}"


def test_no_group_is_crowded():
    def function(h):
        for _ in range(400):
            g = h * 1.0
            h = g + 1.0
        return h

    graph = graph_of(function, 1.0)
    assert len(graph.nodes) == 801
    assert max(len(box.children) for box in Scene(graph).boxes) <= 32


@pytest.mark.parametrize("seed", range(5))
def test_links_go_down_and_boxes_do_not_overlap(seed):
    generator = np.random.default_rng(seed)
    widths = generator.integers(40, 250, 25).tolist()
    links = [pair for pair in itertools.combinations(range(25), 2) if generator.random() < 0.12]
    layout = lay_out(tuple(widths), tuple(links))
    for (source, target), lanes in zip(links, layout.lanes):
        assert layout.rows[target] == layout.rows[source] + len(lanes) + 1
    for a, b in itertools.combinations(range(25), 2):
        if layout.rows[a] == layout.rows[b]:
            assert abs(layout.centres[a] - layout.centres[b]) > (widths[a] + widths[b]) / 2


def test_labels_do_not_overlap():
    def function(x, y):
        a = x * y
        b = jnp.sin(a) + x
        c = jnp.log(a) * 0.4
        d = b / y
        return c + d + a

    picture = ElementTree.fromstring(to_svg(graph_of(function, 2.0, 3.0)))
    groups = [e for e in picture.iter() if e.get("class") == "labels"]
    boxes = [
        (*map(float, re.findall(r"-?[\d.]+", group.get("transform"))), 7 * len(group[1].text))
        for group in groups
    ]
    assert len(boxes) >= 10
    for (x, y, width), (other_x, other_y, other) in itertools.combinations(boxes, 2):
        assert abs(y - other_y) >= 12 or abs(x - other_x) >= (width + other) / 2
