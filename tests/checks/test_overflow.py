from programs import check

PATIENT = "examine-seconds = 600"


def test_a_wrap_whose_size_matters_is_told_with_its_true_value(tmp_path):
    source = """
    @jax.jit
    def f(a, b, n):
        mean = (a + b) / 2  # expect: overflow "300 does not fit uint8, and became 44, in 1 of 2 elements"
        is_far = (a - b) > 128  # expect: overflow "-1 does not fit uint8, and became 255"
        pairs = n * n  # expect: overflow "`pairs` wrapped: 10,000,000,000 does not fit int32, and became 1,410,065,408"
        total = jnp.full(30_000, n).sum()  # expect: overflow "3,000,000,000 does not fit int32"
        label = (n // 500).astype(jnp.int8)  # expect: overflow "200 does not fit int8, and became -56"
        factorial = jnp.prod(jnp.arange(1, 14))  # expect: overflow "6,227,020,800"
        counts = jnp.zeros(2, jnp.uint8).at[jnp.zeros(300, int)].add(1)  # expect: overflow "300 does not fit uint8"
        return mean, is_far, pairs, total / n, label, factorial, counts

    f(np.uint8([200, 1]), np.uint8([100, 2]), 100_000)
    """
    check(tmp_path, source, settings=PATIENT)


def test_hashes_generators_and_masked_wraps_are_healthy(tmp_path):
    source = """
    @jax.jit
    def f(a, b, cells, seed, key):
        distance = jnp.where(a > b, a - b, b - a)
        bucket = (cells[0] * 73856093 ^ cells[1] * 19349663) % 101
        rolling = lax.scan(lambda h, c: (h * 31 + c, None), jnp.int32(7), jnp.arange(20))[0]
        uniform = (seed * jnp.uint32(1664525) + jnp.uint32(4013904223)) / 2.0**32
        signed = jnp.abs(cells[2] * 1103515245 + 12345) % 1000 / 1000
        low = cells[3].astype(jnp.uint8), (cells[3] >> 8).astype(jnp.uint8)
        ring = (a[0] + b[0]) % 16
        ticks = (b - a).astype(jnp.int8) * 0.1
        draws = jax.random.randint(key, (3,), 0, 10)
        return distance, bucket, rolling, uniform, signed, low, ring, ticks, draws

    f(np.uint8([200, 1]), np.uint8([100, 2]), np.array([900, 800, 700, 600]), np.uint32(4e9), jax.random.key(0))
    """
    check(tmp_path, source, settings=PATIENT)


def test_a_counter_that_wraps_between_samples_is_found_in_its_call(tmp_path):
    source = """
    @jax.jit
    def constant(seen):
        return seen + 4_194_304  # expect: overflow "2,147,483,648 does not fit int32"

    @jax.jit
    def varying(seen, lengths):
        seen = seen + lengths.sum()  # expect: overflow "`seen` wrapped"
        return seen, 1.0 / seen

    @jax.jit
    def reset_by_the_caller(count):
        return count + 5_000_000

    seen, other, count = jnp.int32(0), jnp.int32(0), jnp.int32(0)
    for n in range(700):
        seen = constant(seen)
        other, _ = varying(other, np.int32([2_000_000, 2_000_000 + n % 2]))
        count = reset_by_the_caller(count if n % 400 else jnp.int32(0))
    """
    outcome = check(tmp_path, source, settings=PATIENT)
    assert outcome.finding("4_194_304")["moment"]["call"] == 512
    assert outcome.finding("lengths.sum")["moment"]["call"] == 537


def test_a_wrap_in_a_call_that_was_not_kept_is_reckoned(tmp_path):
    source = """
    @jax.jit
    def tick(steps):
        return steps + 1  # expect: overflow "32,768 does not fit int16"

    steps = jnp.int16(30_000)
    for _ in range(30_000):
        steps = tick(steps)
    """
    (finding,) = check(tmp_path, source, settings=PATIENT).findings
    assert finding["moment"]["call"] == 2768
