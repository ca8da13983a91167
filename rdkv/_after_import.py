"""Import one module as soon as another is imported.

transformers' registry of attention functions lives in a module that takes seconds to load and brings
Triton with it. Waiting for that module keeps `import rdkv` and `rdkv --help` instant.
"""

import sys
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def after_import(trigger: str, follower: str) -> None:
    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            import_module(follower)

    class Finder(MetaPathFinder):
        def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name == trigger else None
            if spec and spec.origin:
                spec.loader = Loader(name, spec.origin)
            return spec

    if trigger in sys.modules:
        import_module(follower)
    else:
        sys.meta_path.insert(0, Finder())
