from hypothesis import given
from hypothesis import strategies as st

from jaxscope.model.findings import Span
from jaxscope.source.edits import follow

THEN = "a = 1\nb = f(\n    a,\n)\nc = log(b)\nd = 4\n"


def where(now, line, end_line=None):
    followed = follow(Span("m.py", line, 0, end_line or line, 1), THEN, now)
    return followed.span.line, followed.stale


def test_a_changed_line_is_found_among_new_neighbours():
    assert where(THEN.replace("c = log(b)", "eps = 1e-9\nc = log(b + eps)"), 5) == (6, True)


def test_a_moved_line_is_not_stale():
    assert where("c = log(b)\n" + THEN.replace("c = log(b)\n", ""), 5) == (1, False)


def test_a_line_added_inside_a_span_makes_it_stale():
    assert where(THEN.replace("    a,\n", "    a,\n    2,\n"), 2, 4) == (2, True)


def test_line_ends_do_not_count():
    assert where(THEN.replace("\n", " \r\n"), 5) == (5, False)


@given(st.lists(st.sampled_from([*THEN.split("\n"), "new"]), min_size=1), st.integers(1, 6))
def test_a_marker_stays_in_the_file_and_is_fresh_only_on_its_own_text(lines, line):
    now, stale = where("\n".join(lines), line)
    assert 1 <= now <= len(lines)
    assert stale or lines[now - 1] == THEN.split("\n")[line - 1]
