"""Following keys from call to call, and through eager code."""

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxscope.engine import guard
from jaxscope.engine.checks.base import Check, Context
from jaxscope.engine.checks.call_sites import call_under_way
from jaxscope.engine.checks.key_reuse import key_flow
from jaxscope.engine.checks.key_reuse.explanation import explain
from jaxscope.engine.checks.key_reuse.key_flow import KeyName, Reuse, Root, Use
from jaxscope.engine.ir import structure
from jaxscope.engine.jax_internals import jaxprs, keys, marks
from jaxscope.engine.jax_internals.calls import ArrayImpl
from jaxscope.engine.watch.records import Function
from jaxscope.model.findings import Moment

FREE_CALLS = 256
"""How many of each function's calls are followed without `--trace-twice`."""
_MAX_USES_PER_ARGUMENT = 4
_MAX_KNOWN_REUSES = 2000


class KeyReuse(Check):
    """A `keys.KeyListener`."""

    urgency = 2
    feature = keys.FEATURE

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._is_thorough = context.is_thorough
        self._reader = key_flow.FlowReader(self._name)
        self._names: dict[int, tuple[weakref.ref[Any], KeyName]] = {}
        self._pending: collections.deque[tuple[Reuse, int, Moment | None]] = collections.deque()
        self._known: set[Any] = set()
        self._restarts = self._eager_calls = 0

    def start(self) -> None:
        keys.install(self)

    def restart(self) -> None:
        self._restarts += 1
        self._eager_calls = 0
        self._known.clear()

    def poll(self, is_last: bool) -> None:
        while self._pending:
            reuse, restarts, moment = self._pending.popleft()
            if restarts == self._restarts and (finding := explain(reuse, self.project)):
                self.report(replace(finding, moment=moment))

    def on_function(self, function: Function) -> None:
        def first_call(arguments: list[Any], results: Sequence[Any]) -> None:
            function.on_call = tuple(f for f in function.on_call if f is not first_call)
            with guard.guarded(keys.FEATURE):
                if follow := self._follower(function):
                    function.on_call += (follow,)
                    follow(arguments, results)

        if keys.FEATURE not in guard.failures:
            function.on_call += (first_call,)

    def _follower(self, function: Function) -> Callable[[list[Any], Sequence[Any]], None] | None:
        """None for a function that has nothing to do with keys, which then costs nothing."""
        is_cast = function.name == "convert_element_type"
        wanted = [
            index
            for index, aval in enumerate(function.out_avals)
            if key_flow.is_keylike(aval) or (is_cast and key_flow.is_counter(aval))
        ]
        if not wanted and not key_flow.consumes_keys(function.jaxpr):
            return None
        flow = self._reader.read(function.jaxpr)
        passed_on = [(i, flow.results[i]) for i in wanted if type(flow.results[i].root) is int]
        uses, arity = _first_few(flow.uses), len(function.in_avals)
        restarts, calls = -1, 0

        def follow(arguments: list[Any], results: Sequence[Any]) -> None:
            nonlocal restarts, calls
            if restarts != self._restarts:
                restarts, calls = self._restarts, 0
            calls += 1
            if (calls > FREE_CALLS and not self._is_thorough()) or len(arguments) != arity:
                return
            reuses = flow.reuses if calls == 1 else ()
            try:
                self._follow(function, uses, reuses, passed_on, arguments, results)
            except Exception as error:
                guard.fail(keys.FEATURE, error)

        return follow if uses or passed_on or flow.reuses else None

    def _follow(
        self,
        function: Function,
        uses: Sequence[tuple[KeyName, Use]],
        reuses: Sequence[Reuse],
        passed_on: Sequence[tuple[int, KeyName]],
        arguments: list[Any],
        results: Sequence[Any],
    ) -> None:
        def resolve(name: KeyName) -> KeyName:
            if type(name.root) is int and not name.steps:
                return self._name(arguments[name.root])
            return key_flow.substitute(name, lambda position: self._name(arguments[position]), {})

        if (uses or reuses) and not key_flow.is_in_derivative(source := marks.current_source()):
            for first, second, loop in reuses:
                self._note(Reuse(first.within(source), second.within(source), loop), function)
            self._consume([(resolve(name), use.within(source)) for name, use in uses], function)
        for index, name in passed_on:
            self._give_name(jaxprs.buffers(results[index])[0], resolve(name))

    def consumed(self, key: Any) -> None:
        if self._follows_eager_call() and not key_flow.is_in_derivative(
            source := marks.current_source()
        ):
            self._consume([(self._name(key), Use((source,)))])

    def folded(self, key: Any, data: Any, result: Any) -> None:
        if self._follows_eager_call():
            self._give_name(result, self._name(key).then("random_fold_in", "", self._name(data)))

    def differentiating_scan(self, params: Mapping[str, Any]) -> None:
        source = marks.current_source()
        if self._follows_eager_call() and not key_flow.is_in_derivative(source):
            loop = structure.scan(params)
            is_random = key_flow.consumes_keys(loop.body)
            for reuse in self._reader.read_loop(loop, source) if is_random else ():
                self._note(reuse)

    def _follows_eager_call(self) -> bool:
        self._eager_calls += 1
        return self._eager_calls <= 4 * FREE_CALLS or self._is_thorough()

    def _consume(self, uses: list[tuple[KeyName, Use]], function: Function | None = None) -> None:
        uses = [(name, use) for name, use in uses if type(name.root) is Root]
        for name, use in uses:
            earlier = name.root.uses and key_flow.earlier_use(name.root.uses, name.steps)
            if earlier and earlier[1] == self._restarts:
                self._note(Reuse(earlier[0], use), function)
        for name, use in uses:
            key_flow.note_use(name.root.uses, name.steps, (use, self._restarts))

    def _note(self, reuse: Reuse, function: Function | None = None) -> None:
        where = tuple(hash(s.traceback) for s in (*reuse.first.sources, *reuse.second.sources))
        if where not in self._known and len(self._known) < _MAX_KNOWN_REUSES:
            self._known.add(where)
            self._pending.append((reuse, self._restarts, function and call_under_way(function)))

    def _name(self, array: Any) -> KeyName:
        if type(array) is not ArrayImpl:
            # A NumPy array may have been filled anew.
            return key_flow.constant(array) or KeyName(Root())
        known = self._names.get(id(array))
        if known and known[0]() is array:
            return known[1]
        name = KeyName(Root(is_concrete=True))
        self._give_name(array, name)
        return name

    def _give_name(self, array: Any, name: KeyName) -> None:
        if type(name.root) is Root:
            name.root.is_concrete = True
        key, forget = id(array), self._names.pop
        self._names[key] = weakref.ref(array, lambda _: forget(key, None)), name


def _first_few(uses: Sequence[tuple[KeyName, Use]]) -> list[tuple[KeyName, Use]]:
    """A step may derive a key for each of a hundred layers. If it repeats one, it repeats all."""
    counts: collections.Counter[Any] = collections.Counter()
    chosen = []
    for name, use in uses:
        counts[name.root] += 1
        is_given = type(name.root) is int or (type(name.root) is Root and name.root.is_concrete)
        if is_given and counts[name.root] <= _MAX_USES_PER_ARGUMENT:
            chosen.append((name, use))
    return chosen
