"""Introspect any callable that is passed as a handler: partials, wrappers, methods, tools and callable objects."""

import functools
import inspect
from annotationlib import Format
from functools import Placeholder
from inspect import Parameter
from typing import Any

import pydantic

from .._json import Json
from .._schema.normalization import SchemaError
from .annotations import Scope

_get_signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)

# `functools.wraps` copies the first from any partial, and every model inherits the second.
_INHERITED_DOCS = {inspect.getdoc(functools.partial), inspect.getdoc(pydantic.BaseModel.__init__)}


class CallableInfo:
    """A callable as a chain of layers, from the one that is called to the one whose source holds the annotations."""

    def __init__(self, function: Any, owner: type | None = None) -> None:
        """`owner` is the class of a method that is not bound yet, once that is known."""
        self.layers = [function]
        while (inner := _unwrap_callable(self.layers[-1])) is not None and not any(
            inner is layer for layer in self.layers
        ):
            self.layers.append(inner)
        self.source = self.layers[-1]
        self._owner = owner

    @property
    def name(self) -> str:
        named = next(
            (layer for layer in self.layers if hasattr(layer, "__name__") or not _is_wrapper(layer)), self.source
        )
        return getattr(named, "__name__", type(named).__name__)

    @property
    def doc(self) -> str:
        """A class's docstring comes last: that of its `__call__` or `__init__` is more specific."""
        own_docs = [_get_own_doc(layer) for layer in self.layers]
        class_docs = [layer.__doc__ for layer in self.layers if not _is_wrapper(layer) and not inspect.isroutine(layer)]
        return next(
            (doc for doc in map(inspect.cleandoc, filter(None, own_docs + class_docs)) if doc not in _INHERITED_DOCS),
            "",
        )

    @property
    def is_async(self) -> bool:
        """A sync wrapper runs in a thread, and any awaitable that it returns is awaited."""
        return inspect.iscoroutinefunction(self._outermost_function) or inspect.iscoroutinefunction(self.layers[0])

    @property
    def is_generator(self) -> bool:
        """A wrapper may collect the items. If it does not, a sync generator is still read as a result."""
        return inspect.isgeneratorfunction(self._outermost_function) or inspect.isasyncgenfunction(self.source)

    @property
    def _outermost_function(self) -> Any:
        return next((layer for layer in self.layers if inspect.isfunction(layer)), None)

    @property
    def bound_arguments(self) -> Json:
        """The arguments that partials and methods supply, by name."""
        return self._signature[0]

    @property
    def parameters(self) -> list[Parameter]:
        """The parameters that remain unbound."""
        return self._signature[1]

    @functools.cached_property
    def _signature(self) -> tuple[Json, list[Parameter]]:
        # `inspect.signature` alone follows `__wrapped__` past a partial, and shows bound keywords as defaults.
        positional: list[Any] = []
        keywords: Json = {}
        for layer in self.layers:
            if isinstance(layer, functools.partial):
                outer = iter(positional)  # The arguments of outer layers fill this layer's placeholders first.
                filled = [next(outer, value) if value is Placeholder else value for value in layer.args]
                positional, keywords = [*filled, *outer], {**layer.keywords, **keywords}
            elif inspect.ismethod(layer):
                positional = [layer.__self__, *positional]
            elif inspect.isclass(layer) or hasattr(layer, "__signature__"):
                break
        try:
            signature = _get_signature(layer)
            bound = {**signature.bind_partial(*positional).arguments, **keywords}
            if bound:
                signature = _get_signature(functools.partial(layer, *positional, **keywords))
        except (TypeError, ValueError) as error:
            raise SignatureError(f"its signature cannot be read ({error}). Wrap it in an annotated function") from error
        open_names = {name for name, value in bound.items() if value is Placeholder}
        if len(open_names) < sum(value is Placeholder for value in positional):
            raise SignatureError("its partial has a Placeholder in *args, which has no name. Wrap it in a function")
        bound = {name: value for name, value in bound.items() if name not in open_names}
        return bound, [parameter for parameter in signature.parameters.values() if parameter.name not in bound]

    @property
    def needs_instance(self) -> bool:
        scope, _, _ = getattr(self.source, "__qualname__", "").rpartition(".")
        if not scope or scope.endswith("<locals>") or not (self.parameters and hasattr(self.source, "__code__")):
            return False
        first = self.parameters[0].name
        return self.source.__code__.co_varnames[:1] == (first,) and (first in ("self", "cls") or bool(self._owner))

    @functools.cached_property
    def scope(self) -> Scope:
        instance = next((layer.__self__ for layer in self.layers if inspect.ismethod(layer)), self._owner)
        return Scope([self.source], instance if isinstance(instance, type) else type(instance))

    @functools.cached_property
    def context_names(self) -> set[str]:
        return {p.name for p in self.parameters if p.annotation is not p.empty and self.scope.is_context(p.annotation)}


class SignatureError(SchemaError):
    """The signature cannot be read, as with many built-in functions."""


def _unwrap_callable(layer: Any) -> Any:
    if isinstance(layer, functools.partial):
        return layer.func
    if inspect.ismethod(layer):
        return layer.__func__
    if inspect.isclass(layer):
        return layer.__init__
    if hasattr(layer, "__wrapped__"):
        return layer.__wrapped__
    call = layer.__call__ if callable(layer) else None
    return call if inspect.ismethod(call) or isinstance(call, functools.partial) else None


def _is_wrapper(layer: Any) -> bool:
    return isinstance(layer, functools.partial) or hasattr(layer, "__wrapped__")


def _get_own_doc(layer: Any) -> str | None:
    if not inspect.isroutine(layer):
        return None if inspect.isclass(layer) else getattr(layer, "__dict__", {}).get("__doc__")
    if getattr(layer, "__name__", "") in ("__call__", "__init__"):  # Their inherited docstrings are generic.
        return layer.__doc__ if inspect.isfunction(layer) else None
    return inspect.getdoc(layer)
