"""Wrappers on other libraries' objects that last for one Trainer call."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class _Wrapper(partial):  # type: ignore[type-arg]
    def __reduce__(self) -> Any:
        """A copy or a pickle of the patched object gets the original method, and none of our threads and locks."""
        return partial, (self.args[-1],)


class Patches:
    """Remembers what it replaced, so that `undo` leaves no trace."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def around(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of `target.name` to `wrapper`, which gets the original as its first argument."""
        self.replace(target, name, _Wrapper(wrapper, getattr(target, name)))

    def replace(self, target: object, name: str, value: object) -> None:
        own = vars(target).get(name, _ABSENT)
        setattr(target, name, value)
        self.on_undo(partial(delattr, target, name) if own is _ABSENT else partial(setattr, target, name, own))

    def before(self, target: object, name: str, action: Callable[[], object]) -> None:
        self.around(target, name, partial(_act_before, action))

    def after(self, target: object, name: str, action: Callable[[], object]) -> None:
        self.around(target, name, partial(_act_after, action))

    def set_variable(self, name: str, value: str) -> None:
        """In the environment."""
        before, os.environ[name] = os.environ.get(name), value
        self.on_undo(lambda: os.environ.pop(name, None) if before is None else os.environ.update({name: before}))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _act_before(action: Callable[[], object], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    action()
    return original(*args, **kwargs)


def _act_after(action: Callable[[], object], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    action()
    return result
