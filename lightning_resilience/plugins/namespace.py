"""Refuses a Trainer of the other Lightning namespace, whose own errors would not say what to import."""

import functools
import sys

from lightning_resilience.trainer.namespace import PACKAGES, namespace_of


@functools.cache  # Lightning asks in each step
def _other_namespace(caller: str, kind: type) -> str | None:
    theirs, is_trainers, _ = caller.partition(".trainer.")
    is_own = any(base.__module__.startswith(f"{theirs}.") for base in kind.__mro__)
    return theirs if is_trainers and theirs in PACKAGES and not is_own else None


class OfOneNamespace:
    """A base of every class that a Trainer takes."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A failing `isinstance` reads this, and is all that a Trainer does with us before it raises."""
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == "abc":
            caller = caller.f_back or caller
        if theirs := _other_namespace(caller.f_globals.get("__name__", ""), type(self)):  # type: ignore[arg-type]
            own = namespace_of(self).__name__
            ours = next(found for found in type(self).__mro__ if found.__module__.startswith(f"{PACKAGES[own]}."))
            module = PACKAGES[theirs] + ".testing" * ours.__module__.endswith(".testing")
            raise TypeError(
                f"This {ours.__name__} is made for {own}, but the Trainer is from {theirs}. "
                f"Use `from {module} import {ours.__name__}`."
            )
        return type(self)
