"""How the user's script was started, noted when this package is imported."""

import os
import sys
from typing import NamedTuple


class Invocation(NamedTuple):
    arguments: list[str]
    directory: str
    import_path: list[str]


# By the time of `fit`, a script may have changed all three.
AT_IMPORT = Invocation(sys.argv[1:], os.getcwd(), sys.path[:])


def main_program() -> tuple[str, str] | None:
    """("module", name) or ("script", path), or None if there is no program that could be run again."""
    main = sys.modules["__main__"]
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    if spec is not None:
        return None if spec.name == "__main__" else ("module", spec.name)
    return ("script", file) if file and os.path.isfile(file) else None


def command() -> list[str]:
    program = main_program()
    return [program[1] if program else "interactive", *AT_IMPORT.arguments]
