"""Whether all that a file does with a value passes over its NaNs, as `np.nanmean` does.

Once a value is in NumPy only the source can tell, and it tells before the program gets there. The
value is followed by name, whatever the order of the statements. Any use that is not known counts.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from jaxscope.model.findings import Span
from jaxscope.source.functions import FunctionNode, last_name, local_names, root_name
from jaxscope.source.statements import Statement

_SKIPPING = re.compile(r"nan[a-z]+|nan_to_num|masked_invalid|dropna|fillna")
_MASKING = ("where", "select")
_TESTS = ("isnan", "isfinite")
_KEEPING = frozenset(
    """abs array asarray astype block_until_ready concatenate copy device_get dict enumerate flatten
    float float32 float64 get hstack item items list map ravel reshape round squeeze stack tolist
    transpose tree_map tuple values vstack zip""".split()  # noqa: SIM905
)
_CONTAINERS = ("list", "dict", "defaultdict", "deque", "zeros", "empty", "full", "ones")
_STORING = ("append", "extend", "insert", "update")
_DESCRIBING = ("shape", "size", "ndim", "dtype", "len", "keys")
_CALLING_BACK = ("callback", "pure_callback", "io_callback")
_WRAPPING = (ast.BinOp, ast.UnaryOp, ast.List, ast.Tuple, ast.Starred, ast.keyword)
_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.DictComp)

Keys = tuple[str, ...]
"""Under which the value lies in dicts, outermost first, as far as that is known."""


@dataclass(frozen=True)
class Uses:
    skipped_by: str | None = None
    """A function or an idiom that passes over its NaNs. Without one, it is left in a dict."""


def of_operand(text: str, span: Span, function: str, other_keys: set[str]) -> Uses | None:
    """For what the expression at `span` was given. None if a NaN may be put to use.

    `other_keys` lead to the other entries of a dict that it came in.
    """
    statement = Statement.at(text, span, function)
    search = _Search(statement, other_keys, False)
    readers = [search.start] if span.column is not None else _readers(statement.node)
    return search.verdict(bool(readers) and all(search.is_taken(call, ()) for call in readers))


def _readers(node: ast.AST) -> list[ast.AST]:
    """Python 3.10 gives only a line. These are its calls that may have read an array, and its
    variables that anything else may have."""
    name = last_name(node.func) if isinstance(node, ast.Call) else ""
    if name in _KEEPING or name in _CALLING_BACK or _SKIPPING.fullmatch(name):
        return [node]
    if isinstance(node, ast.Name):
        return [node] * _is_load(node)
    parts = (part for part in ast.iter_child_nodes(node) if part is not getattr(node, "func", None))
    return [reader for part in parts for reader in _readers(part)]


def of_result(
    text: str, span: Span, function: str, other_keys: set[str], position: int | None
) -> Uses | None:
    """For what the expression at `span` gave, or the element of that at `position`."""
    search = _Search(Statement.at(text, span, function), other_keys, False)
    targets = getattr(search.parents.get(search.start), "targets", [None])
    if position is not None and position < len(parts := getattr(targets[0], "elts", ())):
        return search.verdict(search.is_stored(parts[position], ()))
    return search.verdict(search.is_spent(search.start, ()))


def is_masked_later(text: str, span: Span, function: str) -> bool:
    """Whether all that is computed from the result at `span` goes through a `where`."""
    search = _Search(Statement.at(text, span, function), set(), True)
    return search.is_spent(search.start, ()) and search.skipped_by is not None


def keeps_loop_going(text: str, span: Span) -> bool:
    """Whether the line of `span` is a `while`, with a comparison that must hold."""

    def has_comparison(test: ast.AST) -> bool:
        if isinstance(test, ast.BoolOp):
            return any(map(has_comparison, test.values))
        return not isinstance(test, ast.UnaryOp) and any(
            isinstance(node, ast.Compare) for node in ast.walk(test)
        )

    path = Statement.at(text, Span(span.file, span.line), "").path
    loops = (node for node in path if isinstance(node, ast.While))
    return any(span.line < loop.body[0].lineno and has_comparison(loop.test) for loop in loops)


class _Search:
    """Each test holds if no NaN can be put to use from there on."""

    def __init__(self, statement: Statement, other_keys: set[str], is_in_jax: bool) -> None:
        self._module, self.start = statement.path[0], statement.path[-1]
        self._other_keys, self._is_in_jax = other_keys, is_in_jax
        nodes = self._nodes = list(ast.walk(self._module))
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._seen: set[tuple[ast.AST, Keys]] = set()
        self.skipped_by: str | None = None
        self._is_in_dict = self._is_in_object = False

    def verdict(self, is_spent: bool) -> Uses | None:
        # Another file may read an object's attributes.
        is_left = self._is_in_dict and not self._is_in_object
        return Uses(self.skipped_by) if is_spent and (self.skipped_by or is_left) else None

    def is_spent(self, node: ast.AST, keys: Keys) -> bool:
        """Of the value of an expression."""
        if (node, keys := keys[:4]) in self._seen:
            return True
        self._seen.add((node, keys))
        if self._is_filtered(node) or (self._is_in_jax and self._is_masked(node)):
            return True
        match parent := self.parents.get(node):
            case ast.Assign(targets=targets):
                return all(self.is_stored(target, keys) for target in targets)
            case ast.AnnAssign(target=target) | ast.AugAssign(target=target):
                return self.is_stored(target, keys)
            case ast.For(target=target) | ast.comprehension(target=target) if node is parent.iter:
                is_pair = last_name(getattr(node, "func", node)) in ("items", "enumerate")
                return self.is_stored(
                    getattr(target, "elts", [target])[-1] if is_pair else target, keys
                )
            case ast.Subscript(value=value, slice=key) if value is node:
                return self._is_entry_spent(parent, _text(key), keys)
            case ast.Attribute(attr=name):
                return self._is_attribute_spent(parent, name, keys)
            case ast.Dict() if isinstance(node, ast.expr) and node in parent.values:
                return self.is_spent(
                    parent, self._under(parent.keys[parent.values.index(node)], keys)
                )
            case ast.keyword(arg=str(name)) if last_name(self._callee(parent)) in (
                "dict",
                "update",
            ):
                return self.is_spent(parent, self._under(ast.Constant(name), keys))
            case ast.Return():
                return self._is_returned(node, keys)
            case ast.Call():
                return node is not parent.func and self.is_taken(parent, keys, node)
            case ast.Lambda():
                call = self.parents[parent]
                return last_name(self._callee(parent)) in _KEEPING and self.is_spent(call, ())
            case ast.Expr():
                return True
            case ast.Subscript() | ast.Compare():
                return self._is_in_jax and self.is_spent(parent, ())
        return isinstance(parent, _WRAPPING + _COMPREHENSIONS) and self.is_spent(parent, keys)

    def is_taken(self, call: ast.AST, keys: Keys, argument: ast.AST | None = None) -> bool:
        """Of an argument of a call, or of the object whose method it is."""
        if not isinstance(call, ast.Call):
            return isinstance(call, ast.BinOp) and self.is_spent(call, ())
        name = last_name(call.func)
        if _SKIPPING.fullmatch(name) or (self._is_in_jax and name in _MASKING):
            self.skipped_by = self.skipped_by or f"`{ast.unparse(call.func)}`"
            return True
        if name in _DESCRIBING or (name in _TESTS and self._is_filtered(call)):
            return True
        if name in _STORING and isinstance(call.func, ast.Attribute):
            return self._is_put_into(call.func.value, keys)
        if name in (*_CALLING_BACK, "map", "tree_map") and call.args:
            given = ast.Call(call.args[0], [], [])
            self.parents[given] = self.parents[call]
            is_known = isinstance(given.func, ast.Lambda) or last_name(given.func)
            is_spent = bool(is_known) and self.is_taken(given, ())
            return is_spent and (name in _CALLING_BACK or self._is_kept(given, call))
        functions = [call.func] if isinstance(call.func, ast.Lambda) else self._definitions(name)
        if functions:
            return all(self._is_passed(f, call, argument, keys) for f in functions)
        is_jax = self._is_in_jax and name != "print" and root_name(call.func) not in ("np", "plt")
        keeps_keys = name not in ("items", "values", "get")
        return (name in _KEEPING or is_jax) and self.is_spent(call, keys if keeps_keys else ())

    def _is_kept(self, given: ast.Call, call: ast.Call) -> bool:
        """`map(float, x)` gives back what `float(x)` would."""
        return last_name(given.func) not in _KEEPING or self.is_spent(call, ())

    def is_stored(self, target: ast.AST, keys: Keys) -> bool:
        match target:
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return all(self.is_stored(part, keys) for part in parts)
            case ast.Subscript():
                return self._is_put_into(target, keys)
            case ast.Attribute() | ast.Name() | ast.arg():
                self._is_in_object |= isinstance(target, ast.Attribute)
                mentions = self._mentions(target)
                return all(self.is_spent(n, keys) for n in mentions if _is_load(n))
        return False

    def _is_put_into(self, container: ast.AST, keys: Keys) -> bool:
        """Only one that is made here has no other names."""
        match container:
            case ast.Subscript(value=value, slice=key):
                return self._is_put_into(value, self._under(key, keys))
            case ast.Call(func=ast.Attribute(attr="setdefault", value=value), args=[key, *_]):
                return self._is_put_into(value, self._under(key, keys))
        values = self._values_bound(container)
        return bool(values) and all(map(_is_new, values)) and self.is_stored(container, keys)

    def _values_bound(self, variable: ast.AST) -> list[ast.AST | None]:
        """None for a binding that is no plain assignment."""
        values = []
        for target in (n for n in self._mentions(variable) if not _is_load(n)):
            outer = self.parents[target]
            if isinstance(outer, ast.Tuple):
                given = getattr(getattr(self.parents[outer], "value", None), "elts", ())
                is_paired = len(given) == len(outer.elts)
                values.append(given[outer.elts.index(target)] if is_paired else None)  # type: ignore
            elif not isinstance(outer, ast.AugAssign):
                is_plain = isinstance(outer, ast.Assign | ast.AnnAssign)
                values.append(outer.value if is_plain else None)  # type: ignore
        return values

    def _under(self, key: ast.AST | None, keys: Keys) -> Keys:
        self._is_in_dict |= (text := _text(key)) is not None
        return keys if text is None else (text, *keys)

    def _is_entry_spent(self, entry: ast.AST, key: str | None, keys: Keys) -> bool:
        if not _is_load(entry):
            return True
        if key is not None and (key != keys[0] if keys else key in self._other_keys):
            self._is_in_dict = True
            return True
        return self.is_spent(entry, keys if key is None else keys[1:])

    def _is_attribute_spent(self, attribute: ast.AST, name: str, keys: Keys) -> bool:
        call = self.parents[attribute]
        if isinstance(call, ast.Call) and call.func is attribute:
            return name in _STORING or self.is_taken(call, keys)
        is_other = name in self._other_keys
        return name in _DESCRIBING or self._is_entry_spent(
            attribute, name if is_other else None, ()
        )

    def _is_filtered(self, node: ast.AST) -> bool:
        """As in `x[~np.isnan(x)]`, `np.where(np.isnan(x), 0, x)` and `... if np.isfinite(x)]`."""
        for outer in self._outwards(node):
            for test, holds, kept in _filters(outer):
                operand = _finite_if(test, holds)
                if operand is None:
                    continue
                is_tested = any(part is node for part in ast.walk(test))
                is_kept = any(part is node for part in ast.walk(kept))
                if is_tested or (is_kept and ast.dump(operand) == ast.dump(node)):
                    self.skipped_by = self.skipped_by or "a filter for NaNs"
                    return True
        return False

    def _is_masked(self, node: ast.AST) -> bool:
        """As in `x[valid]` and `x * valid`."""
        match self.parents.get(node):
            case ast.Subscript(value=value, slice=mask) if value is node:
                pass
            case ast.BinOp(op=ast.Mult(), left=left, right=right):
                mask = left if right is node else right
            case _:
                return False
        names = [part for part in ast.walk(mask) if isinstance(part, ast.Name)]
        sources = [mask, *(value for name in names for value in self._values_bound(name) if value)]
        parts = (part for source in sources for part in ast.walk(source))
        if is_mask := any(isinstance(p, ast.Compare) or last_name(p) in _TESTS for p in parts):
            self.skipped_by = self.skipped_by or "a mask"
        return is_mask

    def _is_passed(
        self, function: ast.AST, call: ast.Call, argument: ast.AST | None, keys: Keys
    ) -> bool:
        assert isinstance(function, FunctionNode | ast.Lambda)
        parameters = [p for p in ast.walk(function.args) if isinstance(p, ast.arg)]
        parameters = [p for p in parameters if p.arg not in ("self", "cls")]
        if argument in call.args and len(call.args) <= len(parameters) and not function.args.vararg:
            parameters = [parameters[call.args.index(argument)]]  # type: ignore
        return all(self.is_stored(parameter, keys) for parameter in parameters)

    def _is_returned(self, node: ast.AST, keys: Keys) -> bool:
        name = getattr(self._scope_of(node, None), "name", None)
        mentions = [n for n in self._nodes if name and last_name(n) == name]
        calls = [self.parents[n] for n in mentions if getattr(self.parents[n], "func", None) is n]
        return 0 < len(calls) == len(mentions) and all(self.is_spent(c, keys) for c in calls)

    def _definitions(self, name: str) -> list[ast.AST]:
        return [n for n in self._nodes if isinstance(n, FunctionNode) and n.name == name]

    def _mentions(self, variable: ast.AST) -> list[ast.AST]:
        """All attributes of one name are taken for the same."""
        if isinstance(variable, ast.Attribute):
            return [n for n in self._nodes if getattr(n, "attr", None) == variable.attr]
        name = _name_of(variable)
        scope = self._scope_of(variable, name)
        same = (n for n in ast.walk(scope) if name and _name_of(n) == name)
        return [n for n in same if self._scope_of(n, name) is scope]

    def _scope_of(self, node: ast.AST, name: str | None) -> ast.AST:
        """The one that binds `name`, or with none the innermost function."""
        for outer in self._outwards(node):
            if isinstance(outer, FunctionNode) and (name is None or name in local_names(outer)):
                return outer
            if isinstance(outer, ast.Lambda) and name in [p.arg for p in outer.args.args]:
                return outer
        return self._module

    def _callee(self, argument: ast.AST) -> ast.AST:
        return getattr(self.parents[argument], "func", argument)

    def _outwards(self, node: ast.AST) -> Iterator[ast.AST]:
        while outer := self.parents.get(node):
            yield (node := outer)


def _name_of(node: ast.AST) -> str:
    return node.arg if isinstance(node, ast.arg) else getattr(node, "id", "")


def _is_load(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def _is_new(value: ast.AST | None) -> bool:
    """Whether it makes a container."""
    is_display = isinstance(value, (ast.List, ast.Dict, *_COMPREHENSIONS))
    return is_display or (isinstance(value, ast.Call) and last_name(value.func) in _CONTAINERS)


def _filters(node: ast.AST) -> Iterator[tuple[ast.AST, bool, ast.AST]]:
    """A test, an outcome of it, and what is kept only with that outcome."""
    if isinstance(node, ast.Subscript):
        yield node.slice, True, node.value
    elif isinstance(node, ast.ListComp | ast.GeneratorExp):
        yield from ((test, True, node.elt) for each in node.generators for test in each.ifs)
    elif isinstance(node, ast.Call) and last_name(node.func) == "where" and len(node.args) == 3:
        yield from ((node.args[0], True, node.args[1]), (node.args[0], False, node.args[2]))


def _finite_if(test: ast.AST, holds: bool) -> ast.AST | None:
    """What is no NaN where the test has that outcome."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not | ast.Invert):
        return _finite_if(test.operand, not holds)
    is_call = isinstance(test, ast.Call) and len(test.args) == 1
    return test.args[0] if is_call and last_name(test.func) == _TESTS[holds] else None  # type: ignore


def _text(key: ast.AST | None) -> str | None:
    return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else None
