"""A document agrees with the client that edits it, however that client counts."""

from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from lsprotocol import types

from jaxscope.server.lsp.documents import Documents
from jaxscope.server.main import Server

UNITS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}
lines = st.lists(st.text("ab \t\f\x1c\u2028\x85é∇😀", max_size=5), min_size=1, max_size=4)


def position(rows, row, column, encoding):
    codec, width = UNITS[encoding]
    return types.Position(row, len(rows[row][:column].encode(codec)) // width)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(lines, lines, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.sampled_from(list(UNITS)), st.data())  # fmt: skip
def test_edits_and_positions(rows, typed, end, has_bom, encoding, data):
    rows = ["\ufeff" * has_bom + rows[0], *rows[1:]]
    documents = Documents()
    documents.encoding = encoding
    documents.did_open("file:///a.py", end.join(rows))
    document = documents.open["file:///a.py"]
    places = [(r, c) for r, row in enumerate(rows) for c in range(len(row) + 1)]
    first, last = sorted(data.draw(st.sampled_from(places)) for _ in range(2))
    where = types.Range(position(rows, *first, encoding), position(rows, *last, encoding))

    if (column := last[1] - (has_bom and last[0] == 0)) >= 0:
        assert document.point(where.end) == (last[0] + 1, column)
        assert document.position(last[0] + 1, column) == where.end
    before = "\n".join([*rows[: first[0]], rows[first[0]][: first[1]]])
    after = "\n".join([rows[last[0]][last[1] :], *rows[last[0] + 1 :]])
    edited = document.edited(types.TextDocumentContentChangePartial(where, end.join(typed)))
    assert edited.text == (before + "\n".join(typed) + after).removeprefix("\ufeff")


def test_a_file_opened_through_a_link_keeps_the_clients_spelling(tmp_path):
    (real := tmp_path / "real.py").touch()
    (link := tmp_path / "a [1] (2).py").symlink_to(real)
    (loop := tmp_path / "loop.py").symlink_to(loop)
    documents = Documents()
    for uri in (link.as_uri(), loop.as_uri(), "file:///a%00.py"):
        documents.did_open(uri, "")
    assert documents.uri_of(real.resolve()) == link.as_uri()
    assert documents.uri_of(Path("/b #1%.py")) == "file:///b%20%231%25.py"


async def test_the_server_keeps_nothing_for_a_keystroke():
    protocol = Server().protocol
    for version in range(10):
        document = types.VersionedTextDocumentIdentifier(version, "file:///a.py")
        params = types.DidChangeTextDocumentParams(document, [])
        protocol.handle_message(types.DidChangeTextDocumentNotification(params))
    assert protocol._request_futures == {}
