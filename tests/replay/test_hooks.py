"""An object whose class has its own way of being pickled is saved without running that."""

import programs


def test_it_is_replayed_from_its_attributes(tmp_path):
    outcome = programs.run(
        tmp_path,
        """
        class Trainer:
            def __init__(self, floor):
                self.floor, self.log = floor, open("log.txt", "w")
            def __getstate__(self):
                print("saved")
                return [self.floor]
            def __setstate__(self, state):
                (self.floor,) = state
            def loss(self, w):
                return jnp.log(w - self.floor).sum()
        print(jax.jit(Trainer(2.0).loss)(jnp.ones(3)))
        """,
    )
    assert outcome.process.stdout == "nan\n"
    replayed = programs.jaxscope(tmp_path, "replay")
    assert "remains" in replayed.stdout + replayed.stderr
