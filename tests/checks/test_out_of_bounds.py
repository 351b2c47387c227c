from programs import check

PATIENT = "examine-seconds = 600"


def test_each_way_to_index_is_told_with_its_numbers(tmp_path):
    source = """
    @jax.jit
    def f(x, table, ids, i):
        a = table[ids]  # expect: out-of-bounds "index 7 into an axis of 5 read row 4, for 2 of 3 indices in `ids`"
        b = x[i]  # expect: out-of-bounds "index 6 into an axis of 5 read element 4"
        c = x[-i - 1]  # expect: out-of-bounds "index -7 into an axis of 5 read element 0"
        d = x.at[ids].add(1.0)  # expect: out-of-bounds "index 7 into an axis of 5 wrote nothing, for 2 of 3"
        e = lax.dynamic_slice_in_dim(x, i - 2, 3)  # expect: out-of-bounds "a slice of 3 from index 4 into an axis of 5 was moved to start at 2"
        g = lax.dynamic_update_slice(x, x[:1] + 9, (i,))  # expect: out-of-bounds "index 6 into an axis of 5 overwrote element 4"
        h = table[0, ids]  # expect: out-of-bounds "index 7 into an axis of 2 read element 1"
        k = x[9]  # expect: out-of-bounds "index 9 into an axis of 5"
        m = jnp.take(ids, ids)  # expect: out-of-bounds "read a fill value"
        n = jax.ops.segment_sum(x[1:4], ids, 2)  # expect: out-of-bounds "index 7 into an axis of 2 wrote nothing"
        o = jax.vmap(lambda j: x[j])(ids)  # expect: out-of-bounds "index 7 into an axis of 5"
        p = jax.vmap(lambda j: lax.dynamic_update_slice(x, x[:1] + 9, (j,)))(ids)  # expect: out-of-bounds "overwrote element 4"
        return a, b, c, d, e, g, h, k, m, n, o, p

    f(np.arange(5.0), np.arange(10.0).reshape(5, 2), np.array([1, 5, 7]), 6)
    """
    check(tmp_path, source, settings=PATIENT)


def test_what_is_masked_or_chosen_is_healthy(tmp_path):
    source = """
    from jax.experimental import checkify

    @jax.jit
    def f(x, ids, i):
        is_real = ids < len(x)
        masked = jnp.where(is_real, x[ids], 0), (x[ids] * is_real).sum()
        weights = jnp.exp(x[ids] - x[ids].max()) * is_real
        softmax = jax.nn.softmax(jnp.where(is_real, x[ids], -1e9))
        chosen = x.at[ids].get(mode="clip"), x.at[ids].set(
            7.0,
            mode="drop",
        )
        nothing = x.at[ids].add(2.0 * is_real)
        guarded = x.at[i].set(jnp.where(i < len(x), 3.0, x[i]))
        aside = x.at[jnp.where(x > 2, 0, len(x))].set(8.0)
        padded = jax.ops.segment_sum(x[1:4], jnp.minimum(ids, 2), 2)
        unused = x[i + 1]
        ahead = lax.scan(lambda now, t: (x[t + 1], now), x[0], jnp.arange(5))[1]
        own = jnp.interp(x + 9, x, x), jnp.roll(x, i), jnp.bincount(ids, length=2)
        return masked, weights / weights.sum(), softmax, chosen, nothing, guarded, aside, padded, ahead, own

    def lookup(x, ids):
        return x[ids]

    def with_mask(x, ids):
        return x[ids], ids < len(x)

    x, ids = np.arange(5.0), np.array([1, 5, 7])
    f(x, ids, 6), jax.jit(with_mask)(x, ids)
    print(jax.jit(checkify.checkify(lookup, checkify.index_checks))(x, ids)[0].get())
    """
    assert "out-of-bounds indexing" in check(tmp_path, source, settings=PATIENT).process.stdout


def test_a_late_fault_is_dated_by_its_call_or_its_iteration(tmp_path):
    source = """
    @jax.jit
    def remember(buffer, cursor):
        return buffer.at[cursor].set(1.0 + cursor), cursor + 1  # expect: out-of-bounds "index 5000 into"

    def step(total, t):
        return total + jnp.arange(30.0)[t], None  # expect: out-of-bounds "index 30 into"

    state = jnp.zeros(5000), jnp.int32(0)
    for _ in range(6000):
        state = remember(*state)
    jax.jit(lambda x: lax.scan(step, x, jnp.arange(100)))(0.0)
    """
    outcome = check(tmp_path, source, settings=PATIENT)
    assert outcome.finding("buffer.at")["moment"]["call"] == 5001
    assert outcome.finding("arange(30.0)")["moment"]["iterations"] == [30]


def test_a_librarys_index_counts_only_if_it_is_the_users(tmp_path):
    source = """
    import equinox as eqx

    @eqx.filter_jit
    def embed(table, tokens):
        return jax.vmap(table)(tokens)  # expect: out-of-bounds "index 4 into an axis of 4 read row 3"

    embed(eqx.nn.Embedding(weight=jnp.arange(8.0).reshape(4, 2)), jnp.array([0, 4]))
    """
    (finding,) = check(tmp_path, source, settings=PATIENT).findings
    assert finding["related"][0]["message"] == "inside `__call__`"


def test_a_sharded_table_is_judged_on_its_devices(tmp_path):
    source = """
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

    @jax.jit
    def total(prices, items):
        return prices[items].sum()  # expect: out-of-bounds "for 1 of 8 indices in `items`"

    rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
    total(jnp.arange(8.0), jax.device_put(np.arange(1, 9), rows))
    """
    check(tmp_path, source, settings=PATIENT, devices=2)


def test_what_a_callback_returned_in_a_loop_is_no_index_of_the_users(tmp_path):
    source = """
    from jax.experimental import io_callback

    def add(total, x):
        number = io_callback(lambda: np.int32(2), jax.ShapeDtypeStruct((), np.int32), ordered=True)
        return total + x / number, None

    print(jax.jit(lambda xs: lax.scan(add, 0.0, xs)[0])(jnp.arange(5.0)))
    """
    assert check(tmp_path, source, settings=PATIENT).value("add", "number")["value"]["max"] == 2
