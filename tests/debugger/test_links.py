from jaxscope.debugger import links


def test_output_may_be_cut_anywhere():
    path = "/a folder/é;\x07.py"
    stream = "\x1b[1mplain\n" + links.wrap("two\nlines\n", path, 7) + "after\n"
    for cut in range(len(stream)):
        unwrapper = links.Unwrapper()
        pieces = [*unwrapper.feed(stream[:cut]), *unwrapper.feed(stream[cut:])]
        assert "".join(piece["output"] for piece in pieces) == "\x1b[1mplain\ntwo\nlines\nafter\n"
        linked = [piece for piece in pieces if "line" in piece]
        assert "".join(piece["output"] for piece in linked).rstrip() == "two\nlines"
        assert {(piece["source"]["path"], piece["line"]) for piece in linked} == {(path, 7)}
