"""How the user's script was started, and how it has ended."""

import os
import sys

from lightning_resilience._util.this_process import PROCESS


def main_program() -> tuple[str, str] | None:
    """("module", name) or ("script", path), or None if there is no program that could be run again."""
    main = sys.modules["__main__"]
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    if spec is not None:
        return None if spec.name == "__main__" else ("module", spec.name)
    return ("script", file) if file and os.path.isfile(file) else None


def command() -> list[str]:
    program = main_program()
    return [program[1] if program else "interactive", *PROCESS.arguments]


def script_ended_well() -> bool | None:
    """In an exit handler. None if Python does not tell: at the script's end, or after `sys.exit` outside our agent."""
    final = getattr(sys, "last_value", None)
    return None if final is None else isinstance(final, SystemExit) and not final.code
