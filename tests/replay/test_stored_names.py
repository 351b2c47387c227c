"""The names by which a capture calls jaxscope. Every scenario checks its own captures too."""

import importlib
import inspect
import io

import jax
import optax

from jaxscope.engine.capture import pickles
from replay.stored_names import CLOUDPICKLE, PARAMETERS, PICKLES, check_pickle


class Plain:
    pass


def test_each_is_still_there():
    module = importlib.import_module(PICKLES)
    found = {name: list(inspect.signature(getattr(module, name)).parameters) for name in PARAMETERS}
    assert found == PARAMETERS
    assert pickles.cloudpickle().__name__ == CLOUDPICKLE


def test_the_reducers_use_these_and_no_others():
    class Pickler(pickles.cloudpickle().Pickler):
        def reducer_override(self, value):
            if type(value) is Plain:
                return pickles.by_attributes(value)
            return pickles.reduce(value, lambda module: True) or super().reducer_override(value)

    call = pickles.CompiledCall(jax.nn.relu, False, jax.tree.structure(([], {})), [], {})
    values = call, jax.jit(abs), optax.scale(2.0), jax.devices()[0], Plain(), pickles.Gap("why")
    Pickler(stream := io.BytesIO(), protocol=4).dump(values)
    assert check_pickle(stream.getvalue()) == PARAMETERS.keys()
