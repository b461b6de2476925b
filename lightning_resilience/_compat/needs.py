"""Checks that a library has the private names that we use, so that a version which we have not tried fails clearly."""

import dis
import functools
import inspect
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from lightning_resilience._util.console import say


@dataclass(frozen=True, eq=False)
class Needs:
    """The private names that one feature uses."""

    #: Names, separated by spaces, under their owner as `module` or `module:Class`. "a|b" means either.
    names: Mapping[str, str]
    #: What the user goes without if one is missing. Empty if nothing works then.
    otherwise: str = ""

    @functools.cached_property
    def missing(self) -> str | None:
        for path, names in self.names.items():
            try:
                owner = pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                return path.replace(":", ".")
            for name in names.split():
                if not any(_defines(owner, choice) for choice in name.split("|")):
                    return f"{path.replace(':', '.')}.{name.partition('|')[0]}"
        return None

    @property
    def are_met(self) -> bool:
        return self.missing is None

    @property
    def shortfall(self) -> str:
        library = str(self.missing).partition(".")[0]
        return f"{library} {getattr(sys.modules.get(library), '__version__', '')} has no {self.missing}"

    def check(self, *, speaks: bool) -> bool:
        """Raise if nothing works without them, or else say what is switched off."""
        if not self.are_met and not self.otherwise:
            raise RuntimeError(
                f"lightning-resilience can't work here: {self.shortfall}. Upgrade lightning-resilience, install a "
                "version that its docs list as tested, or set LIGHTNING_RESILIENCE=0."
            )
        if not self.are_met and speaks:
            say(f"{self.shortfall}, so {self.otherwise}.")
        return self.are_met


def _defines(owner: object, name: str) -> bool:
    """An instance's attribute shows in the code of its class, so no instance is needed."""
    if not isinstance(owner, type):
        return hasattr(owner, name)
    return name in dir(owner) or any(_sets(base, name) for base in owner.__mro__)


def _sets(kind: type, name: str) -> bool:
    if _has_foreign_init(kind):
        return True
    methods = (inspect.unwrap(value) for value in vars(kind).values() if inspect.isfunction(value))
    codes = (code for method in methods if (code := getattr(method, "__code__", None)) and name in code.co_names)
    steps = (step for code in codes for step in dis.get_instructions(code))
    is_stored = any((step.opname, step.argval) == ("STORE_ATTR", name) for step in steps)
    return is_stored or name in getattr(kind, "__annotations__", ())


def _has_foreign_init(kind: type) -> bool:
    """A script or a library may have wrapped it in a way that hides its code. That is no reason to refuse."""
    init = vars(kind).get("__init__")
    is_elsewhere = inspect.isfunction(init) and inspect.unwrap(init).__module__ != kind.__module__
    return is_elsewhere or isinstance(init, functools.partialmethod)
