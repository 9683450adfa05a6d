"""`@tensor.op`: a function on arrays. In a build file a call declares a step; inside another op it is just a call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from ensue import extension
from ensue.errors import EnsueError, Mistake
from ensue.extension import Task, Traits
from ensue.tensor import files, trees
from ensue.tensor.handles import Kind, TensorHandle, checked_options
from ensue.tensor.trees import Place, Shape

Function = Callable[..., Any]

_evaluating: ContextVar[bool] = ContextVar("evaluating", default=False)


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """Make calls of ops compute, where they would otherwise declare."""
    token = _evaluating.set(True)
    try:
        yield
    finally:
        _evaluating.reset(token)


class Op:
    """What `@tensor.op` makes of a function."""

    __wrapped__: Function

    def __init__(
        self, function: Function, gradient: Function | None, host: bool, shape: Function | None, options: dict[str, Any]
    ) -> None:
        if not callable(function) or isinstance(function, Op | Task):
            raise Mistake(f"@tensor.op takes one plain function, not {function!r}; give options by name")
        for name, value in ("gradient", gradient), ("shape", shape):
            if value is not None and not callable(value):
                raise Mistake(f"the op's {name} is {value!r}, but must be a function")
        if shape is not None and not host:
            raise Mistake("shape= is for ops with host=True; the shapes of other ops are inferred")
        functools.update_wrapper(self, function, updated=())
        self.gradient, self.host, self.shape = gradient, bool(host), shape
        self.options = checked_options(options)
        self.label: str = self.options.get("name") or self.task.label

    @functools.cached_property
    def task(self) -> Task[..., Any]:
        return extension.task_function(self.__wrapped__, Traits(), name=self.options.get("name"))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        signature = inspect.signature(self.__wrapped__)
        try:
            return signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Mistake(f"this call does not fit {self.label}{signature}: {error}") from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._bind(args, kwargs).arguments
        if _evaluating.get() or any(isinstance(leaf, jax.core.Tracer) for leaf in (*args, *kwargs.values())):
            return self.apply(dict(given))
        kind = Kind.HOST if self.host else Kind.OP
        return OpHandle(kind, self, given, Traits()).options(**self.options)

    def __repr__(self) -> str:
        return f"<tensor op {self.label}>"

    def __reduce__(self) -> Any:
        """An op that can be imported is pickled by its name, so that its code counts as any function's does."""
        module, name = getattr(self, "__module__", ""), getattr(self, "__qualname__", "")
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is self:
            return name
        state = {key: value for key, value in vars(self).items() if key not in ("task", "__doc__")}
        return object.__new__, (Op,), state

    def __ensue_reach__(self, names: frozenset[str]) -> object:
        """Tell the fingerprint of code what an op consists of."""
        return self.__wrapped__, self.gradient, self.host, self.shape, self.options

    def _with_defaults(self, arguments: dict[str, Any]) -> inspect.BoundArguments:
        bound = inspect.BoundArguments(inspect.signature(self.__wrapped__), arguments)
        bound.apply_defaults()
        return bound

    def _body(self, arguments: dict[str, Any]) -> Any:
        bound = self._with_defaults(dict(arguments))
        with evaluating():
            return self.__wrapped__(*bound.args, **bound.kwargs)

    def _inputs(self, arguments: dict[str, Any]) -> list[Any]:
        bound = self._with_defaults(dict(arguments))
        return [*bound.args, *bound.kwargs.values()]

    def _call_with_inputs(self, function: Function, first: tuple[Any, ...], inputs: list[Any]) -> Any:
        """Call `gradient` or `shape` with all inputs or, if it takes fewer, with those that hold arrays."""
        try:
            inspect.signature(function).bind(*first, *inputs)
        except TypeError:
            inputs = [one for one in inputs if trees.arrays(one)]
        with evaluating():
            return function(*first, *inputs)

    def apply(self, arguments: dict[str, Any], stored: Any = None) -> Any:
        """Compute or trace the result. A host op that has already run is given its `stored` result."""
        if not self.host and self.gradient is None:
            return self._body(arguments)
        inputs = trees.arrays(arguments)
        if self.host and stored is None and not any(isinstance(one, jax.core.Tracer) for one in inputs):
            return self.on_host(arguments)
        # JAX's custom gradients work on lists of arrays, so the result's outline is kept on the side.
        result = None

        def forward(inputs: list[Any], known: list[Any]) -> list[Any]:
            nonlocal result
            now = trees.filled(arguments, inputs)
            if stored is not None:
                result = trees.filled(stored, known)
            elif self.host:
                result = _called_back(self.on_host, now, self._declared_outline(now))
            else:
                result = self._body(now)
            found, result = trees.arrays(result), trees.outline(result)
            return found

        def backward(inputs: list[Any], upstream: list[Any]) -> tuple[list[Any], None]:
            upstream = [np.zeros(one.shape, np.float32) if one.dtype == jax.dtypes.float0 else one for one in upstream]
            found = self._gradients(trees.filled(result, upstream), trees.filled(arguments, inputs))
            return [found.get(place) for place in trees.leaves(arguments, trees.is_array)], None

        function = jax.custom_vjp(forward)
        function.defvjp(lambda inputs, known: (function(inputs, known), inputs), backward)
        outputs = function(inputs, trees.arrays(stored))
        return trees.filled(result, outputs)

    def _declared_outline(self, arguments: dict[str, Any]) -> Any:
        if self.shape is None:
            raise EnsueError(f"the host op '{self.label}' is called inside another op, so it needs shape=")
        return self.result_outline(arguments)

    def result_outline(self, arguments: dict[str, Any]) -> Any:
        """Return what `shape` says of the result."""
        assert self.shape is not None
        return _outline_of(
            self._call_with_inputs(self.shape, (), self._inputs(trees.filled(arguments, trees.abstract(arguments))))
        )

    def on_host(self, arguments: dict[str, Any]) -> Any:
        result = files.as_input(self._body(arguments))
        if self.shape is None:
            return result
        declared = self.result_outline(arguments)
        expected = trees.leaves(declared, trees.is_array)
        # A Python number has no dtype of its own to disagree with.
        numbers = trees.leaves(result, lambda leaf: type(leaf) in (bool, int, float))
        typed = {at: np.asarray(numbers[at], expected[at].dtype) for at in numbers.keys() & expected.keys()}
        result = trees.replaced(result, typed)
        found = trees.leaves(result, trees.is_array)
        if trees.outline(found) != expected:
            raise EnsueError(
                f"the host op '{self.label}' returned {trees.described(result)}, but its shape function "
                f"says {trees.described(declared)}; change one of them"
            )
        return trees.replaced(declared, found)

    def _gradients(self, upstream: Any, arguments: dict[str, Any]) -> dict[Place, Any]:
        if self.gradient is None:
            raise EnsueError(f"no gradient can pass the host op '{self.label}'; give it gradient=")
        try:
            return self._custom_gradients(upstream, arguments)
        except Exception as error:
            if not self.host or isinstance(error, EnsueError):
                raise
        # It cannot be traced, so it is NumPy code, like the op's body.
        wanted = trees.outline(trees.leaves(arguments, trees.is_real))
        found: dict[Place, Any] = _called_back(
            lambda both: self._custom_gradients(*both), (upstream, arguments), wanted
        )
        return found

    def _custom_gradients(self, upstream: Any, arguments: dict[str, Any]) -> dict[Place, Any]:
        """Call the user's function, and return the gradient for each place in the arguments that can have one."""
        assert self.gradient is not None
        inputs = self._inputs(arguments)
        places = self._inputs(trees.mapped(lambda at, leaf: _Mark(at) if trees.is_real(leaf) else leaf, arguments))
        returned = self._call_with_inputs(self.gradient, (upstream,), inputs)
        holders = [marks for marks, one in zip(places, inputs, strict=True) if trees.arrays(one)]
        wanted = trees.leaves(arguments, trees.is_real)
        # It may return a gradient for each input, for each that holds arrays, or for the only one that does.
        layouts = [places, holders]
        if len(holders) == 1:
            layouts.append(holders[0])
        for layout in layouts:
            marks = trees.leaves(layout, lambda leaf: isinstance(leaf, _Mark))
            found = trees.leaves(returned, lambda _: True)
            if all(at in found or (at[:1] in found and found[at[:1]] is None) for at in marks):
                return {mark.place: self._fitted(found.get(at), wanted[mark.place], mark) for at, mark in marks.items()}
        raise EnsueError(
            f"the gradient of '{self.label}' returned {trees.described(returned)}, but must return one gradient "
            f"for each input ({trees.described(arguments)}), or None in its place"
        )

    def _fitted(self, gradient: Any, like: Any, mark: _Mark) -> Any:
        library: Any = jnp if isinstance(like, jax.Array) else np
        if np.shape(gradient) not in ((), like.shape):
            raise EnsueError(
                f"the gradient of '{self.label}' has shape {np.shape(gradient)} for {trees.dotted(mark.place)}, "
                f"which has shape {like.shape}; make them equal"
            )
        return library.broadcast_to(library.asarray(0 if gradient is None else gradient, like.dtype), like.shape)


class OpHandle(TensorHandle):
    """Stands for the result of one call of an op."""

    def __init__(self, kind: Kind, op: Op, arguments: dict[str, Any], traits: Traits) -> None:
        super().__init__(kind, arguments, traits, op.task)
        self.op = op


class _Mark:
    """Stands in the arguments for the array at a place, to find where the user's function puts its gradient."""

    def __init__(self, place: Place) -> None:
        self.place = place


def _called_back(function: Function, argument: Any, result: Any) -> Any:
    """Have the compiled program call NumPy code, whose result has a known outline."""
    template = trees.outline(argument)

    def flat(*arrays: Any) -> list[Any]:
        return trees.arrays(function(trees.filled(template, map(np.array, arrays))))

    found = jax.pure_callback(flat, trees.abstract(result), *trees.arrays(argument), vmap_method="sequential")
    return trees.filled(result, found)


def _outline_of(described: Any) -> Any:
    """Return the outline that the result of a `shape` function describes."""

    def is_pair(item: Any) -> bool:
        shaped = type(item) is tuple and len(item) == 2 and type(item[0]) in (tuple, list)
        return shaped and isinstance(item[1], str | type | np.dtype)

    if is_pair(described):
        return Shape(tuple(described[0]), np.dtype(described[1]))
    if hasattr(described, "shape") and hasattr(described, "dtype"):
        return Shape(tuple(described.shape), np.dtype(described.dtype))
    if type(described) is dict:
        return {key: _outline_of(item) for key, item in described.items()}
    if isinstance(described, tuple | list):
        items = [_outline_of(item) for item in described]
        return type(described)(*items) if hasattr(described, "_fields") else type(described)(items)
    raise EnsueError(
        f"a shape function gave {described!r}, but must give (shape, dtype), or a tuple or dict of such pairs"
    )


@overload
def op(function: Function, /, **options: Any) -> Op: ...
@overload
def op(**options: Any) -> Callable[[Function], Op]: ...
def op(
    function: Any = None,
    /,
    *,
    gradient: Function | None = None,
    host: bool = False,
    shape: Function | None = None,
    **options: Any,
) -> Any:
    """Make a function on arrays an op: calling it declares a step of a tensor program and returns a `Handle`.

    `gradient(upstream, *inputs)` returns one gradient for each input. With `host`, the body is ordinary NumPy code, and
    `shape` maps the inputs' shapes and dtypes to the result's. Other options apply to every call.
    """
    make = functools.partial(Op, gradient=gradient, host=host, shape=shape, options=options)
    return make if function is None else make(function)
