"""Turns Lightning's methods into events."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from types import GeneratorType
from typing import Any

from lightning_resilience._util.patches import Patches
from lightning_resilience.trainer.events import METHODS, LoopListener, MethodCall
from lightning_resilience.trainer.namespace import Trainer


class TrainerAdapter:
    """Wraps a method once, when the first listener for its event is added."""

    def __init__(self, trainer: Trainer, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._listeners: dict[str, list[Any]] = {}
        patches.on_undo(self._listeners.clear)  # they hold the model and the loaders

    def add(self, *listeners: LoopListener) -> None:
        for listener in listeners:
            for event, default in inspect.getmembers(LoopListener, inspect.isfunction):
                if getattr(type(listener), event) is default:
                    continue
                for path in () if event in self._listeners else METHODS.get(event, ()):
                    *owners, method = path.strip(".").split(".")
                    owner = functools.reduce(getattr, owners, self._trainer)
                    self._patches.around(owner, method, partial(self._call, event, owner))
                # A new list, since a listener may add others while it hears an event.
                heard = [*self._listeners.get(event, ()), getattr(listener, event)]
                self._listeners[event] = sorted(heard, key=attrgetter("__self__.order"))

    def emit(self, event: Callable[[LoopListener], None]) -> None:
        for hear in self._listeners.get(event.__name__, ()):
            hear()

    def _call(self, event: str, owner: object, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An `ExitStack` and `contextmanager` are slow for ten listeners in each step, so only an error gets them."""
        call, entered = MethodCall(owner, list(args), kwargs), []
        try:
            for hear in self._listeners.get(event, ()):
                if (around := hear(call)) is not None:
                    next(around) if type(around) is GeneratorType else around.__enter__()
                    entered.append(around)
                if call.is_skipped:
                    break
            else:
                call.result = method(*call.args, **call.kwargs)
            while entered:
                around = entered.pop()
                next(around, None) if type(around) is GeneratorType else around.__exit__(None, None, None)
        except BaseException:
            with ExitStack() as unwinding:
                for around in entered:
                    unwinding.push(_as_context(around) if type(around) is GeneratorType else around)
                raise
        return call.result


@contextmanager
def _as_context(generator: Iterator[None]) -> Iterator[None]:
    return generator
