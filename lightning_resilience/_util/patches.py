"""Wrappers on other libraries' objects that last for one Trainer call."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

_ABSENT = object()


class Wrapper(partial):  # type: ignore[type-arg]
    """Its last argument is the original method."""

    def __reduce__(self) -> Any:
        """A copy or a pickle of the patched object gets the original method, and none of our threads and locks."""
        return partial, (self.args[-1],)


class Patches(ExitStack):
    """Remembers what it replaced, so that `undo`, or the end of a `with` block, leaves no trace."""

    undo, on_undo = ExitStack.close, ExitStack.callback

    def around(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of `target.name` to `wrapper`, which gets the original as its first argument."""
        self.replace(target, name, Wrapper(wrapper, getattr(target, name)))

    def replace(self, target: object, name: str, value: object) -> None:
        own = vars(target).get(name, _ABSENT)
        setattr(target, name, value)
        if own is not _ABSENT:
            self.on_undo(setattr, target, name, own)
        else:  # `delattr` would take a mock's own attribute away too
            self.on_undo(partial(delattr, target) if isinstance(target, type) else vars(target).pop, name)

    def after(self, target: object, name: str, action: Callable[[], object]) -> None:
        self.around(target, name, partial(_act_after, action))

    def set_variable(self, name: str, value: str) -> None:
        """In the environment."""
        before, os.environ[name] = os.environ.get(name), value
        self.on_undo(lambda: os.environ.pop(name, None) if before is None else os.environ.update({name: before}))


def _act_after(action: Callable[[], object], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    action()
    return result


@contextmanager
def temporarily(target: object, name: str, value: object) -> Iterator[None]:
    before = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, before)


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
