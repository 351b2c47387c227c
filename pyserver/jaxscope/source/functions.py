"""The functions that a file defines, and what their text says about how to trace them."""

import ast
import copy
import re
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jaxscope.source.edits import split_lines
from jaxscope.source.text import decode_source, syntax_tree

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

MAX_CHARACTERS = 2_000_000
"""A file is parsed again after each edit, and one of this size takes a second or two."""
_KEPT_FILES = 128
_KEPT_CHARACTERS = 2 * MAX_CHARACTERS

_ARGUMENTS_COMMENT = re.compile(r"#\s*jaxscope:\s*args\b\s*(.*)")
LAMBDA = "<lambda>"
_SHARING = (ast.Global, ast.Nonlocal)
_JITS = ("jit", "pjit", "filter_jit")


class FileTooLarge(SyntaxError):
    """Python could parse the file, and jaxscope will not."""

    def __init__(self) -> None:
        super().__init__(f"the file has more than {MAX_CHARACTERS:,} characters")


@dataclass(frozen=True, eq=False)
class Function:
    node: FunctionNode
    parents: tuple[FunctionNode | ast.ClassDef, ...]
    """Outermost first."""

    @property
    def is_lambda(self) -> bool:
        """Its `node` is then a `def` that does the same, at the same place."""
        return self.node.name == LAMBDA

    @property
    def qualified_name(self) -> str:
        return ".".join(node.name for node in (*self.parents, self.node))

    @property
    def first_line(self) -> int:
        """With its decorators, as in `co_firstlineno`."""
        return min(node.lineno for node in (self.node, *self.node.decorator_list))

    @property
    def is_method(self) -> bool:
        in_class = bool(self.parents) and isinstance(self.parents[-1], ast.ClassDef)
        return in_class and not self.is_lambda

    @property
    def is_constructor(self) -> bool:
        return self.is_method and self.node.name in ("__init__", "__post_init__", "setup")

    @property
    def positional(self) -> list[str]:
        return [p.arg for p in (*self.node.args.posonlyargs, *self.node.args.args)]

    @property
    def parameters(self) -> list[ast.arg]:
        """All but `*args` and `**kwargs`."""
        return [*self.node.args.posonlyargs, *self.node.args.args, *self.node.args.kwonlyargs]

    @property
    def defaults(self) -> dict[str, ast.expr]:
        args = self.node.args
        pairs = [
            *zip(reversed(self.positional), reversed(args.defaults)),
            *zip((p.arg for p in args.kwonlyargs), args.kw_defaults),
        ]
        return {name: default for name, default in pairs if default is not None}

    @property
    def decorators(self) -> list[str]:
        """`jit` for `@jax.jit`, `@jax.jit(...)` and `@partial(jax.jit, ...)` alike."""
        return [last_name(applied(node)) for node in self.node.decorator_list]

    @property
    def is_jitted(self) -> bool:
        return any(name in _JITS for name in self.decorators)

    @property
    def static(self) -> set[str]:
        """The parameters that its decorators mark as static."""
        names: set[str] = set()
        for call in self.node.decorator_list:
            for keyword in call.keywords if isinstance(call, ast.Call) else ():
                if (keyword.arg or "").startswith(("static_", "nondiff_")):
                    names |= self._parameters_listed(keyword.value)
        return names

    def _parameters_listed(self, listing: ast.expr) -> set[str]:
        try:
            items = ast.literal_eval(listing)
            items = items if isinstance(items, tuple | list | set) else [items]
            return {item if isinstance(item, str) else self.positional[item] for item in items}
        except (ValueError, TypeError, IndexError):
            return set()


class Module:
    """A parsed file. Treat it as read-only: `parse` shares it."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise FileTooLarge
        self.text = text
        self.lines = split_lines(text)
        self.tree = syntax_tree(text.removeprefix("\ufeff"))

    @cached_property
    def functions(self) -> list[Function]:
        return list(_functions(self.tree, ()))

    @cached_property
    def lambdas(self) -> list[Function]:
        return list(_lambdas(self.tree, ()))

    def function_at(self, line: int, column: int | None) -> Function | None:
        """By its `def`'s line alone, or a lambda by the byte at which it starts."""
        if column is None:
            return self.function_on(line)
        place = line, column
        return next((f for f in self.lambdas if (f.node.lineno, f.node.col_offset) == place), None)

    def key_of(self, function: Function) -> str:
        """A name that outlasts edits: `f.<lambda>`, and `f.<lambda>#2` for its namesake."""
        return self._keys[function]

    @cached_property
    def _keys(self) -> dict[Function, str]:
        return {function: key for key, function in self.by_key.items()}

    @cached_property
    def by_key(self) -> dict[str, Function]:
        found, counts = {}, Counter[str]()
        for function in (*self.functions, *self.lambdas):
            counts[name := function.qualified_name] += 1
            found[name if counts[name] == 1 else f"{name}#{counts[name]}"] = function
        return found

    def function_on(self, line: int) -> Function | None:
        """The function whose `def` is on `line`."""
        return next((f for f in self.functions if f.node.lineno == line), None)

    def function_around(self, line: int) -> Function | None:
        """The innermost function whose text has `line`."""
        around = [f for f in self.functions if f.node.lineno <= line <= (f.node.end_lineno or 0)]
        return around[-1] if around else None

    def resolve(self, name: str, line: int) -> Function | None:
        """The function of this file that a bare `name` on `line` refers to."""
        inner = self.function_around(line)
        chain = (*inner.parents, inner.node) if inner else ()
        for depth in range(len(chain), -1, -1):
            scope = chain[depth - 1] if depth else None
            if isinstance(scope, ast.ClassDef):
                continue
            found = [f for f in self.functions if (f.node.name, f.parents) == (name, chain[:depth])]
            if found:
                return found[-1]
            if scope is not None and name in local_names(scope):
                return None
        return None

    def chosen_arguments(self, function: Function) -> str | None:
        """The text of a `# jaxscope: args ...` comment on or directly above the definition."""
        if function.is_lambda:
            return None
        first = function.first_line
        while first > 1 and self.lines[first - 2].lstrip().startswith("#"):
            first -= 1
        for line in self.lines[first - 1 : function.node.lineno]:
            if match := _ARGUMENTS_COMMENT.search(line):
                return match[1].strip()
        return None


class _Parsed:
    """The files that were parsed lately, by their text."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: dict[str, Module] = {}
        self._in_use = weakref.WeakValueDictionary[str, Module]()
        self._versions = weakref.WeakValueDictionary[Path, Module]()

    def get(self, text: str, path: Path | None) -> Module:
        module = self._in_use.get(text) or Module(text)
        with self._lock:
            module = self._in_use.setdefault(text, module)
            if path is not None:
                # Or else there would be a tree for each keystroke.
                self._recent.pop(self._versions.get(path, module).text, None)
                self._versions[path] = module
            self._recent.pop(text, None)
            self._recent[text] = module
            while len(self._recent) > _KEPT_FILES or sum(map(len, self._recent)) > _KEPT_CHARACTERS:
                del self._recent[next(iter(self._recent))]
        return module


_parsed = _Parsed()


def parse(text: str) -> Module:
    """Raises `SyntaxError` for any text that Python cannot parse, or that is `FileTooLarge`."""
    return _parsed.get(text, None)


def read_module(path: Path, unsaved: Mapping[str, str]) -> Module:
    """A file as the user sees it, parsed. Raises `OSError` or `SyntaxError`."""
    return _parsed.get(read_text(path, unsaved), path)


def read_text(path: Path, unsaved: Mapping[str, str]) -> str:
    """A file as the user sees it. Raises `OSError` or `FileTooLarge`."""
    if str(path) in unsaved:
        return unsaved[str(path)]
    # No character takes more than four bytes.
    if path.stat().st_size > 4 * MAX_CHARACTERS:
        raise FileTooLarge
    return decode_source(path.read_bytes())


def last_name(node: ast.AST) -> str:
    """`c` for `a.b.c`, and an empty string for anything that does not end in a name."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def root_name(node: ast.AST) -> str:
    """`a` for `a.b[0].c`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def applied(node: ast.expr) -> ast.expr:
    """`f` for `f`, `f(...)` and `partial(f, ...)`."""
    if not isinstance(node, ast.Call):
        return node
    return node.args[0] if last_name(node.func) == "partial" and node.args else node.func


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, in source order, but stays out of nested functions and classes."""
    pending = list(nodes)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, FunctionNode | ast.Lambda | ast.ClassDef):
            pending.extend(list(ast.iter_child_nodes(node))[::-1])


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these statements bind in their own scope."""
    names: set[str] = set()
    comprehended: set[ast.AST] = set()
    for node in walk_scope(nodes):
        if isinstance(node, ast.comprehension):
            comprehended.update(ast.walk(node.target))
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.update(() if node in comprehended else [node.id])
        elif isinstance(node, FunctionNode | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return names


def parameter_names(function: FunctionNode | ast.Lambda) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def undecorated(function: FunctionNode) -> FunctionNode:
    """A shallow copy."""
    bare = copy.copy(function)
    bare.decorator_list = []
    return bare


def local_names(node: FunctionNode) -> set[str]:
    shared = {n for g in walk_scope(node.body) if isinstance(g, _SHARING) for n in g.names}
    return (parameter_names(node) | bound_names(node.body)) - shared


def _functions(
    scope: ast.Module | FunctionNode | ast.ClassDef,
    parents: tuple[FunctionNode | ast.ClassDef, ...],
) -> Iterator[Function]:
    pending: list[ast.AST] = [*reversed(scope.body)]
    while pending:
        node = pending.pop()
        if isinstance(node, FunctionNode):
            yield Function(node, parents)
        if isinstance(node, FunctionNode | ast.ClassDef):
            yield from _functions(node, (*parents, node))
        elif not isinstance(node, ast.expr):
            pending += reversed(list(ast.iter_child_nodes(node)))


def _lambdas(tree: ast.AST, parents: tuple[FunctionNode | ast.ClassDef, ...]) -> Iterator[Function]:
    for node in walk_scope(ast.iter_child_nodes(tree)):
        if isinstance(node, ast.Lambda):
            definition = ast.parse("def f(): return").body[0]
            assert isinstance(definition, ast.FunctionDef)
            definition.name, definition.args = LAMBDA, node.args
            definition.body = [ast.copy_location(ast.Return(node.body), node.body)]
            yield Function(ast.copy_location(definition, node), parents)
            yield from _lambdas(node, parents)
        elif isinstance(node, FunctionNode | ast.ClassDef):
            yield from _lambdas(node, (*parents, node))
