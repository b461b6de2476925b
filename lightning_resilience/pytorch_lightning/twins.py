"""Loads the modules that import Lightning a second time, with `pytorch_lightning` in its place.

The two namespaces have the same code but share no class, so each needs subclasses of its own.
"""

import ast
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType

_TWINS = {
    "lightning.pytorch": "pytorch_lightning",
    "lightning.fabric": "lightning_fabric",
    "lightning_resilience.plugins": f"{__package__}.plugins",
    "lightning_resilience.trainer": f"{__package__}.trainer",
    "lightning_resilience.testing": f"{__package__}.testing",
}


def twin_of(module: str) -> str:
    for original, twin in _TWINS.items():
        if f"{module}.".startswith(f"{original}."):
            return twin + module.removeprefix(original)
    return module


class _TwinLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never cached, since the bytecode beside the file is the original's."""
        tree = ast.parse(self.get_data(self.path))
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module:
                node.module = twin_of(node.module)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    alias.name = twin_of(alias.name)
        return compile(tree, self.path, "exec", dont_inherit=True)


class TwinFinder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        inner = name.removeprefix(f"{__package__}.")
        if twin_of(f"lightning_resilience.{inner}") != name:
            return None
        base = Path(__file__).parents[1].joinpath(*inner.split("."))
        path = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
        return spec_from_file_location(name, path, loader=_TwinLoader(name, str(path))) if path.exists() else None
