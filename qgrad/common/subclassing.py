"""Generated subclasses that put a mixin in front of a user's class, and whose instances still pickle."""

from itertools import takewhile
from types import new_class
from typing import Any, AnyStr, Generic

_generated: dict[tuple[type, ...], type] = {}


def subclass(*bases: type) -> type:
    """The one class with these `bases`: a mixin, the user's class, and any that must follow it."""
    if bases not in _generated:

        def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
            # Pickle cannot import this class by name, but it can import its bases.
            return _blank_instance, bases, self.__getstate__()

        own = bases[1]
        namespace = {"__reduce_ex__": reduce, "__module__": own.__module__, "__doc__": own.__doc__}
        ordered = *bases[:2], *_ancestors_before(bases[2:], own), *bases[2:]
        _generated[bases] = type(own)(own.__name__, (*_anchor(own), *ordered), namespace)
    return _generated[bases]


def _ancestors_before(followers: tuple[type, ...], cls: type) -> list[type]:
    """The ancestors of `cls` that `followers` lack, and whose methods they would hide if they came first."""
    if not followers:
        return []
    lacking = takewhile(lambda each: not any(each in late.__mro__ for late in followers), cls.__mro__[1:])
    # Generic and Protocol have no such methods, and mean something else as direct bases.
    return [each for each in lacking if each.__module__ not in ("typing", "typing_extensions")]


def _anchor(cls: Any) -> tuple[type, ...]:
    """An empty first base, for a class that lists ABC or Generic first.

    Python changes an object's class only if both classes have added the `__dict__` to the same ancestor.
    """
    while cls.__dictoffset__:
        cls = cls.__base__
    if cls is object or cls.__basicsize__ != object.__basicsize__:
        return ()
    return (new_class("Anchor", (cls[AnyStr] if cls is Generic else cls,)),)  # type: ignore[index]


def _blank_instance(*bases: type) -> Any:
    return object.__new__(subclass(*bases))
