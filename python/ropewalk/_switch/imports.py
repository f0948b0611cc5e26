"""Changes to other packages' modules, which can wait for an import and be undone."""

import contextlib
import copy
import sys
from collections.abc import Callable, Container, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

Change = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def after_import(names: Container[str], action: Callable[[ModuleType], None]) -> Iterator[None]:
    """Calls `action` with each of these modules once it has run, before its importer sees it."""

    def find_spec(name: str, *where: Any) -> Any:
        if name not in names:
            return None
        others = (other for other in sys.meta_path if other is not finder)
        spec: Any = next(filter(None, (other.find_spec(name, *where) for other in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            spec.loader = module.__loader__ = loader
            loader.exec_module(module)
            if finder in sys.meta_path:
                action(module)

        spec.loader = copy.copy(loader)  # One loader may serve many modules.
        spec.loader.exec_module = exec_module
        return spec

    finder: Any = SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
