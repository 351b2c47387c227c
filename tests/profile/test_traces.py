"""Traces laid out as XProf expects an accelerator's. They are written here, and no device's own."""

import pytest

from jaxscope.engine.profile import executions, xspace
from jaxscope.engine.profile.executions import Execution

STATS = {"hlo_op": 1, "hlo_module": 2, "program_id": 3, "jit_step": 4}


def number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def message(*fields):
    parts = []
    for key, value in fields:
        value = value.encode() if isinstance(value, str) else value
        is_number = isinstance(value, int)
        parts += [number(key << 3 | 2 * (not is_number))]
        parts += [number(value) if is_number else number(len(value)) + value]
    return b"".join(parts)


def plane(name, lines):
    """An event is its name, or that and the one to display, its start and length in µs, and stats."""
    names = [event[0] for events in lines.values() for event in events]

    def stat(key, value):
        kind = 4 if isinstance(value, int) else 7 if value in STATS else 5
        return 4, message((1, STATS[key]), (kind, STATS.get(value, value)))

    def event(name, start, length, stats):
        times = (2, start * 10**6), (3, length * 10**6)
        return 4, message((1, names.index(name) + 1), *times, *map(stat, stats, stats.values()))

    def described(key, name):
        full, shown = name if isinstance(name, tuple) else (name, "")
        return 4, message((1, key), (2, message((1, key), (2, full), (4, shown))))

    return 1, message(
        (2, name),
        *((3, message((2, n), (3, 1000), *(event(*e) for e in each))) for n, each in lines.items()),
        *(described(key, name) for key, name in enumerate(names, 1)),
        *((5, message((1, key), (2, message((1, key), (2, n))))) for n, key in STATS.items()),
    )


def read(*planes):
    found = executions.of_planes(xspace.read(message(*planes)))
    return [
        (e.module, e.instruction, e.kernel, round(e.start * 1e6), round(e.end * 1e6)) for e in found
    ]


HOST = plane("/host:CPU", {"main": [("launch", 0, 1, {"hlo_op": "fusion.1"})]})


def test_a_gpus_kernels_are_on_its_streams():
    own = {"hlo_module": "jit_step", "program_id": 7}
    kernels = [
        ("loop_add_fusion_1", 10, 5, own | {"hlo_op": "while.3::loop_add_fusion.1"}),
        ("gemm_fusion_dot_2", 20, 300, own | {"hlo_op": "command_buffer"}),
    ]
    gpu = plane("/device:GPU:0", {"Stream #13(Compute)": kernels, "XLA Ops": kernels})
    assert read(HOST, gpu) == [
        ("jit_step", "loop_add_fusion.1", "loop_add_fusion_1", 11, 16),
        ("jit_step", "command_buffer", "gemm_fusion_dot_2", 21, 321),
    ]


def test_a_tpus_op_belongs_to_the_module_around_it():
    lines = {
        "XLA Modules": [("jit_step(81)", 0, 50, {}), ("jit_test(9)", 60, 50, {})],
        "XLA Ops": [
            (("%fusion.4 = f32[8]{0} fusion(%p)", "fusion.4"), 5, 10, {}),
            ("%copy.1 = f32[8]{0} copy(%p)", 70, 10, {}),
        ],
        "Steps": [("1", 0, 110, {})],
    }
    assert read(HOST, plane("/device:TPU:0", lines)) == [
        ("jit_step", "fusion.4", "", 6, 16),
        ("jit_test", "copy.1", "", 71, 81),
    ]


def test_a_loop_gets_only_its_own_time_and_what_overlaps_is_split():
    times = {"while": (1, 9), "a": (2, 6), "b": (4, 8)}
    found = [Execution("m", 0, name, 0, *each) for name, each in times.items()]
    seconds, gaps = executions.share_time(found, [True, False, False], (0, 10))
    assert seconds == pytest.approx([2, 3, 3])
    assert gaps == [(0, 1), (9, 10)]
