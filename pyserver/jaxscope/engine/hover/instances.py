"""Objects that nothing in the source makes: a module from its constructor, and its config."""

import ast
import contextlib
import copy
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxscope.engine import objects
from jaxscope.engine.hover import linen
from jaxscope.engine.hover.abstract import abstract
from jaxscope.engine.hover.deferred import Deferred, build
from jaxscope.engine.hover.from_description import NotRecorded, rebuild
from jaxscope.engine.hover.guessing import LastFailure, Parameter, guesses, templates
from jaxscope.engine.hover.options import SIZE, template
from jaxscope.engine.hover.staging import flattened
from jaxscope.engine.hover.targets import UNAVAILABLE, Script
from jaxscope.engine.loading import frames
from jaxscope.engine.loading.descriptions import describe
from jaxscope.engine.loading.workspace import Workspace
from jaxscope.source.functions import Function
from jaxscope.source.usage import Usage, usage_of, usage_of_fields

_LIBRARIES = ("equinox", "flax.linen", "flax.nnx")
_MAX_TRIES, _MAX_DEPTH, _MAX_SETTINGS = 40, 3, 8
_WIDTH = re.compile(r"dim|features|hidden|emb|d_model|width|channels")
_CONFIG = re.compile(r"(\w+_)?(config|cfg|conf|hparams|hps|args|options)")
_LAYER = re.compile(r"(\w+\.)*Module|layer(_instance)?|(sub)?module")
_numbers = itertools.count(-2, -1)


class Instances:
    def __init__(self, script: Script, workspace: Workspace) -> None:
        self._script, self._workspace = script, workspace

    def parameters(self, function: Function) -> list[Parameter]:
        """A function's, for guessing."""
        found = []
        for each in function.parameters:
            annotation = _text_of(each.annotation)
            usage = usage_of(self._script.source, function, each.arg)
            default = function.defaults.get(each.arg)
            is_none = isinstance(default, ast.Constant) and default.value is None
            if default is None or is_none:
                cls = self._class_named(annotation, usage, self._script.top.namespace["__name__"])
                is_static = each.arg in function.static
                made = self._template(cls, usage, 0)
                found.append(Parameter(usage, annotation, is_static, is_none, made))
        return found

    def of(self, cls: type) -> Iterator[object]:
        """Abstract ones, the likeliest first. Raises the first failure if all fail."""
        feedback, errors, has_any = LastFailure(), [], False
        search = guesses(self.fields(cls, 0), [], feedback)
        for values in itertools.islice(search, _MAX_TRIES):
            try:
                instance = self.settled(Deferred("constructed", next(_numbers), cls, values))
            except Exception as failure:
                errors.append(failure)
                feedback.note(failure)
                continue
            has_any, feedback.message = True, ""
            yield instance
        if errors and not has_any:
            raise errors[0]

    def state_of(self, model: object, parameters: list[Parameter]) -> dict[str, object]:
        """What a stateful layer of Equinox takes beside its input."""
        names = [p.usage.name for p in parameters if re.search(r"\bState\b", p.annotation)]
        if not names or _library_of(type(model)) != "equinox":
            return {}
        equinox = sys.modules["equinox"]
        return {names[0]: equinox.filter_eval_shape(equinox.nn.State, model)}

    def settled(self, value: Any) -> object:
        """With its constructor run, so that a trace has its weights and not their making."""
        if type(value) is not Deferred or not _is_model(value.maker):
            return value
        if linen.is_module(value):
            return value
        found: list[Any] = []

        def make(values: dict[str, object]) -> None:
            made = build(values["value"])
            is_pytree = _library_of(type(made)) == "equinox"
            found.extend([abstract(made, ()), None if is_pytree else describe(made)])

        function, inputs = flattened(make, {"value": value}, "make")
        jax.eval_shape(function, *inputs)
        with contextlib.suppress(NotRecorded):
            return rebuild(found[1], self._workspace) if found[1] else found[0]
        return found[0]

    def fields(self, cls: type, depth: int) -> list[Parameter]:
        """Its constructor's."""
        usages = usage_of_fields(self._script.source, {base.__name__ for base in cls.__mro__})
        found = []
        for each in _signature(cls):
            if (each.default is each.empty or each.default is None) and each.name not in (
                "parent",
                "name",
            ):
                annotation = each.annotation if each.annotation is not each.empty else ""
                annotation = (
                    annotation
                    if isinstance(annotation, str)
                    else inspect.formatannotation(annotation)
                )
                usage = usages.attributes.get(each.name) or Usage(each.name)
                is_class = _can_make(each.annotation)
                inner = (
                    each.annotation
                    if is_class
                    else self._class_named(annotation, usage, cls.__module__)
                )
                made = self._template(inner, usage, depth + 1)
                if not made and (_LAYER.fullmatch(annotation) or _LAYER.fullmatch(each.name)):
                    made = _dense_layer(_library_of(cls))
                found.append(Parameter(usage, annotation, True, each.default is None, made))
        return found

    def _template(self, cls: type | None, usage: Usage, depth: int) -> object:
        if cls is None or depth > _MAX_DEPTH:
            return None
        required = [each for each in self.fields(cls, depth) if not each.is_optional]
        return Deferred("constructed", next(_numbers), cls, templates(required))

    def _class_named(self, annotation: str, usage: Usage, module: str) -> type | None:
        """The user's own that it is annotated with, or else a config that has what is used."""
        paths = re.findall(r"[A-Za-z_][\w.]*", annotation) if "[" not in annotation else []
        if not paths and _CONFIG.fullmatch(usage.name) and not usage.keys:
            paths = re.findall(r"\b\w*(?:Config|Cfg|Args|HParams)\b", self._script.source.text)
        for path in dict.fromkeys(paths):
            with contextlib.suppress(*UNAVAILABLE):
                first, *rest = path.split(".")
                found = getattr(sys.modules[module], first)
                for name in rest:
                    found = getattr(found, name)
                if not _can_make(found):
                    continue
                names = {*dir(found), *(each.name for each in _signature(found))}
                if annotation or names >= usage.attributes.keys():
                    return found
        return None


def widths_of(value: object) -> list[int]:
    """The sizes that its settings name. A linen module has no weights yet to tell them."""
    found, pending = [], [build(value)] if linen.is_module(value) else []
    for each in itertools.islice(pending, _MAX_SETTINGS):
        fields = getattr(each, "_asdict", None)
        for name, part in (fields() if fields else objects.attributes(each)).items():
            if type(part) is int and part > 1 and _WIDTH.search(name):
                found.append(part)
            elif _CONFIG.fullmatch(name):
                pending.append(part)
    return found


def constructor_of(method: Function, cls: type) -> Function:
    """What calling the class takes, as a function beside it."""
    if method.node.name == "__init__":
        node = copy.copy(method.node)
        node.args = copy.copy(node.args)
        node.args.args, node.decorator_list = node.args.args[1:], []
    else:
        required = (each.name for each in _signature(cls) if each.default is each.empty)
        node = copy.copy(method.node)
        node.args = ast.arguments([], [ast.arg(name) for name in required], None, [], [], None, [])
    return Function(node, method.parents[:-1])


def _signature(cls: type) -> list[inspect.Parameter]:
    # A metaclass, as NNX has, may take anything.
    maker = cls.__new__ if issubclass(cls, tuple) else cls.__init__
    found = list(inspect.signature(maker).parameters.values())[1:]
    return [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _library_of(cls: type) -> str:
    modules = (objects.class_module(base) for base in objects.bases(cls))
    names = (name for module in modules for name in _LIBRARIES if module.startswith(f"{name}."))
    return next(names, "")


def _dense_layer(library: str) -> Deferred | None:
    """For a module that wraps another."""
    if not library:
        return None
    module, sizes = sys.modules[library], {"in_features": SIZE, "out_features": SIZE}
    if library == "flax.linen":
        return Deferred("constructed", next(_numbers), module.Dense, {"features": SIZE})
    name = "key" if library == "equinox" else "rngs"
    linear = module.nn.Linear if library == "equinox" else module.Linear
    return Deferred("constructed", next(_numbers), linear, {**sizes, name: template(Usage(name))})


def _can_make(cls: Any) -> bool:
    is_users = isinstance(cls, type) and frames.is_users_class(cls)
    return is_users and not (inspect.isabstract(cls) or getattr(cls, "_is_protocol", False))


def _is_model(cls: object) -> bool:
    return isinstance(cls, type) and any(
        "__call__" in vars(base) or base.__name__ == "Module" for base in cls.__mro__
    )


def _text_of(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Constant):
        return str(annotation.value)
    return ast.unparse(annotation) if annotation else ""
