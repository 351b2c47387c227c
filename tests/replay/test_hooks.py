"""An object is saved without running its class's own pickling, or its `__getattr__`."""

import programs
from jaxscope.model.captures import CaptureStore
from replay import stored_names


def test_it_is_replayed_from_its_attributes(tmp_path):
    outcome = programs.run(
        tmp_path,
        """
        import itertools, warnings
        warnings.simplefilter("always")

        class Wrapper:
            def __init__(self, inner):
                self.inner = inner
            def __getattr__(self, name):
                print(name)
                return getattr(self.inner, name)
            def __call__(self, w):
                return w + self.start
        shift = Wrapper(range(0))

        class Trainer:
            def __init__(self, floor):
                self.floor, self.log, self.steps = floor, open("log.txt", "w"), itertools.count()
            def __getstate__(self):
                print("saved")
                return [self.floor]
            def __setstate__(self, state):
                (self.floor,) = state
            def loss(self, w):
                return jnp.log(shift(w) - self.floor).sum()
        print(jax.jit(Trainer(2.0).loss)(jnp.ones(3)))
        """,
    )
    assert outcome.process.stdout == "start\nnan\n"
    assert "pickle" not in outcome.process.stderr.lower()
    (capture,) = CaptureStore(tmp_path).paths(kind="fault")
    assert {"Gap", "_blank", "_set_attributes"} <= stored_names.check(capture)
    replayed = programs.jaxscope(tmp_path, "replay")
    assert "remains" in replayed.stdout + replayed.stderr
