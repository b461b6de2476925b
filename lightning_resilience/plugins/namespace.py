"""Refuses a Trainer of the other Lightning namespace, whose own errors would not say what to import."""

import sys

from lightning_resilience.trainer.namespace import PACKAGES, namespace_of


class OfOneNamespace:
    """A base of every class that a Trainer takes."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A failing `isinstance` reads this, and is all that a Trainer does with us before it raises."""
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == "abc":
            caller = caller.f_back or caller
        theirs, is_trainers, _ = caller.f_globals.get("__name__", "").partition(".trainer.")
        if is_trainers and theirs in PACKAGES and theirs != (own := namespace_of(self).__name__):
            ours = next(found for found in type(self).__mro__ if found.__module__.startswith(f"{PACKAGES[own]}."))
            module = PACKAGES[theirs] + ".testing" * ours.__module__.endswith(".testing")
            raise TypeError(
                f"This {ours.__name__} is made for {own}, but the Trainer is from {theirs}. "
                f"Use `from {module} import {ours.__name__}`."
            )
        return type(self)
