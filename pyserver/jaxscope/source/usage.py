"""What a function's body reveals about a parameter that nothing else describes."""

import ast
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from jaxscope.source.calls import bind
from jaxscope.source.functions import Function, Module, last_name

Use = Literal["key", "size", "axis", "shape", "index", "called", "matrix", "flag"]

_ARRAY_ATTRIBUTES = frozenset(
    [
        "T",
        "all",
        "any",
        "argmax",
        "argmin",
        "argsort",
        "astype",
        "at",
        "clip",
        "conj",
        "copy",
        "cumprod",
        "cumsum",
        "diagonal",
        "dot",
        "dtype",
        "flatten",
        "imag",
        "item",
        "mT",
        "max",
        "mean",
        "min",
        "ndim",
        "prod",
        "ravel",
        "real",
        "repeat",
        "reshape",
        "round",
        "shape",
        "size",
        "sort",
        "squeeze",
        "std",
        "sum",
        "swapaxes",
        "take",
        "tolist",
        "trace",
        "transpose",
        "var",
        "view",
        "items",
        "keys",
        "values",
        "get",
    ]
)
_TAKE_A_SIZE = ("range", "arange", "eye", "identity")
_TAKE_A_SHAPE = ("zeros", "ones", "full", "empty")
_MAX_DEPTH = 4


@dataclass
class Usage:
    """One value, and the parts of it that the function takes out."""

    name: str
    uses: set[Use] = field(default_factory=set)
    keys: dict[str, "Usage"] = field(default_factory=dict)
    attributes: dict[str, "Usage"] = field(default_factory=dict)
    items: list["Usage"] = field(default_factory=list)
    """From `a, b = value`."""
    element: "Usage | None" = None
    """From `for element in value`."""
    words: list[str] = field(default_factory=list)
    """The strings that it is compared with."""


def usage_of(module: Module, function: Function, parameter: str) -> Usage:
    usage = Usage(parameter)
    _Reader(module, function, {parameter: usage}, depth=0).read()
    return usage


def usage_of_fields(module: Module, classes: Collection[str]) -> Usage:
    """Of `self` in the methods of those classes. A constructor's parameters count as its fields."""
    usage = Usage("self")
    for method in module.functions:
        if method.is_method and method.parents[-1].name in classes and method.positional:
            names = {method.positional[0]: usage}
            for each in method.parameters[1:] if method.node.name == "__init__" else ():
                names[each.arg] = usage.attributes.setdefault(each.arg, Usage(each.arg))
            _Reader(module, method, names, depth=0).read()
    return usage


class _Reader:
    def __init__(
        self, module: Module, function: Function, names: dict[str, Usage], depth: int
    ) -> None:
        self._module, self._function, self._names, self._depth = module, function, names, depth

    def read(self) -> None:
        for statement in self._function.node.body:
            self._visit(statement)

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            self._visit(node.value)
            pairs = [(node.targets[0], node.value)]
            if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = zip(node.targets[0].elts, node.value.elts)
            for target, part in [(target, self._part(value)) for target, value in pairs]:
                self._assign(target, part)
            return
        if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.DictComp | ast.SetComp):
            for generator in node.generators:
                self._iterate(generator.target, generator.iter)
        elif isinstance(node, ast.For):
            self._iterate(node.target, node.iter)
        elif isinstance(node, ast.Call):
            self._call(node)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            self._mark(node.left, "matrix")
            self._mark(node.right, "matrix")
        elif isinstance(node, ast.If | ast.IfExp):
            self._mark(
                node.test.operand if isinstance(node.test, ast.UnaryOp) else node.test, "flag"
            )
        elif isinstance(node, ast.Compare) and (usage := self._part(node.left)):
            constants = (getattr(each, "value", None) for each in ast.walk(node.comparators[0]))
            usage.words += [each for each in constants if isinstance(each, str)]
        elif isinstance(node, ast.Subscript):
            for index in node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]:
                self._mark(index, "index")
                for bound in ast.iter_child_nodes(index) if isinstance(index, ast.Slice) else ():
                    self._mark(bound, "size")
        self._part(node)
        for child in ast.iter_child_nodes(node):
            self._visit(child)

    def _part(self, node: ast.AST) -> Usage | None:
        """The part of the parameter that an expression stands for, noted as it is found."""
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if not isinstance(node, ast.Subscript | ast.Attribute):
            return None
        if (whole := self._part(node.value)) is None:
            return None
        if isinstance(node, ast.Attribute):
            if node.attr in _ARRAY_ATTRIBUTES:
                return None
            return whole.attributes.setdefault(node.attr, Usage(node.attr))
        if isinstance(node.slice, ast.Slice):
            return whole
        key = node.slice.value if isinstance(node.slice, ast.Constant) else None
        if isinstance(key, str):
            return whole.keys.setdefault(key, Usage(key))
        if isinstance(node.slice, ast.Constant | ast.UnaryOp | ast.Name):
            whole.element = whole.element or Usage(whole.name)
            return whole.element
        return None

    def _assign(self, target: ast.expr, usage: Usage | None) -> None:
        if isinstance(target, ast.Name):
            if usage is None:
                self._names.pop(target.id, None)
            else:
                self._names[target.id] = usage
        elif isinstance(target, ast.Tuple | ast.List):
            for position, part in enumerate(target.elts):
                if usage is not None and position == len(usage.items):
                    usage.items.append(Usage(last_name(part)))
                self._assign(part, usage and usage.items[position])

    def _iterate(self, target: ast.expr, source: ast.expr) -> None:
        is_enumerated = isinstance(source, ast.Call) and last_name(source.func) == "enumerate"
        if is_enumerated and isinstance(target, ast.Tuple) and isinstance(source, ast.Call):
            target, source = target.elts[-1], next(iter(source.args), source)
        if whole := self._part(source):
            whole.element = whole.element or Usage(last_name(target))
            self._assign(target, whole.element)

    def _call(self, call: ast.Call) -> None:
        self._mark(call.func, "called")
        name = last_name(call.func)
        owner = last_name(call.func.value) if isinstance(call.func, ast.Attribute) else ""
        for argument in call.args[:1]:
            if owner in ("random", "jr", "jrandom") and name not in ("key", "PRNGKey"):
                self._mark(argument, "key")
            elif owner != "self" and name in (*_TAKE_A_SIZE, "key", "PRNGKey"):
                self._mark(argument, "size")
            elif name in _TAKE_A_SHAPE:
                self._mark(argument, "shape")
            elif name == "one_hot":
                self._mark(argument, "index")
        for argument in call.args:
            if name in ("dot", "matmul"):
                self._mark(argument, "matrix")
            elif isinstance(argument, ast.Tuple) and (name in _TAKE_A_SHAPE or owner == "random"):
                for size in argument.elts:
                    self._mark(size, "size")
        for keyword in call.keywords:
            if keyword.arg == "axis" or keyword.arg == "shape":
                self._mark(keyword.value, keyword.arg)
        self._follow(call)

    def _follow(self, call: ast.Call) -> None:
        """Read on in a function of this file that the value is passed to, under `grad` or not."""
        target = call.func
        while isinstance(target, ast.Call) and target.args:
            target = target.args[0]
        if not isinstance(target, ast.Name) or self._depth >= _MAX_DEPTH:
            return
        if callee := self._module.resolve(target.id, call.lineno):
            parts = {name: self._part(node) for name, node in bind(call, callee).items()}
            if names := {name: part for name, part in parts.items() if part}:
                _Reader(self._module, callee, names, self._depth + 1).read()

    def _mark(self, node: ast.AST, use: Use) -> None:
        if usage := self._part(node):
            usage.uses.add(use)
