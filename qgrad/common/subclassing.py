"""Generated subclasses that put a mixin in front of a user's class, and whose instances still pickle."""

from typing import Any

_generated: dict[tuple[type, ...], type] = {}


def subclass(*bases: type) -> type:
    """The one class with these `bases`: a mixin, the user's class, and any that must follow it."""
    if bases not in _generated:

        def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
            # Pickle cannot import this class by name, but it can import its bases.
            return _blank_instance, bases, self.__getstate__()

        own = bases[1]
        namespace = {"__reduce_ex__": reduce, "__module__": own.__module__, "__doc__": own.__doc__}
        _generated[bases] = type(own)(own.__name__, bases, namespace)
    return _generated[bases]


def _blank_instance(*bases: type) -> Any:
    return object.__new__(subclass(*bases))
