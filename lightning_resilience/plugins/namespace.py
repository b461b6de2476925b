"""Refuses a Trainer of the other Lightning namespace, whose own errors would not say what to import."""

import sys

from lightning.pytorch import Trainer

_IMPORTS = {"lightning.pytorch": "lightning_resilience", "pytorch_lightning": "lightning_resilience.pytorch_lightning"}
_OWN = Trainer.__module__.partition(".trainer")[0]
(_OTHER,) = _IMPORTS.keys() - {_OWN}


class OfOneNamespace:
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A failing `isinstance` reads this, and is all that a Trainer does with us before it raises."""
        if _OTHER in sys.modules and (caller := sys._getframe().f_back):
            if caller.f_globals.get("__name__") == "abc":
                caller = caller.f_back or caller
            if caller.f_globals.get("__name__", "").startswith(f"{_OTHER}.trainer."):
                ours = next(found for found in type(self).__mro__ if found.__module__.startswith(_IMPORTS[_OWN] + "."))
                module = _IMPORTS[_OTHER] + ".testing" * ours.__module__.endswith(".testing")
                raise TypeError(
                    f"This {ours.__name__} is made for {_OWN}, but the Trainer is from {_OTHER}. "
                    f"Use `from {module} import {ours.__name__}`."
                )
        return type(self)
