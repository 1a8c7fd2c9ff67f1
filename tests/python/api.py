"""Prints the interface of the module that its argument names, one fact a line."""

import ast
import contextlib
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator

# Only the package makes these, so their constructors are no part of the interface.
HANDED_OUT = {
    "Communicator",
    "DeviceMemory",
    "Path",
    "Persistent",
    "ProcessGroup",
    "Ref",
    "Request",
    "Stats",
    "Window",
    "Worker",
}


def parameters(function: Callable[..., object]) -> str:
    """Leaves out the annotations, which each version of Python prints in its own way."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return without_addresses(inspect.Signature(bare))


def without_addresses(value: object) -> str:
    text = repr(value) if isinstance(value, str) else str(value)
    return re.sub(r"<(?:[\w.]+\.)?(\w+) object at 0x\w+>", r"<\1>", text)


def describe(name: str, value: object) -> str:
    if isinstance(value, staticmethod | classmethod):
        return f"{type(value).__name__} {name}{parameters(value.__func__)}"
    if inspect.isroutine(value) and inspect.isfunction(inspect.unwrap(value)):
        return f"def {name}{parameters(value)}"
    if isinstance(value, property):
        return f"{'attribute' if value.fset else 'property'} {name}"
    if hasattr(value, "__get__"):
        return f"attribute {name}"
    return f"{name} = {without_addresses(value)}"


def is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "commsvc"


def is_public(name: str, value: object) -> bool:
    if name in ("__del__", "__post_init__", "__repr__"):
        return False
    if not name.startswith("__"):
        return not name.startswith("_")
    # Python's own additions, such as those to a dataclass, differ between its versions.
    written = inspect.isfunction(value) and "/commsvc/" in value.__code__.co_filename
    return written or isinstance(value, property) or name in ("__init__", "__new__")


def instance_attributes(kind: type) -> list[str]:
    names = list(inspect.get_annotations(kind))
    with contextlib.suppress(OSError):
        for node in ast.walk(ast.parse(inspect.getsource(kind))):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    names.append(name)
    return [name for name in names if not name.startswith("_")]


def members(name: str, kind: type) -> list[str]:
    found: dict[str, str] = {}
    for base in filter(is_ours, reversed(kind.__mro__)):
        for member in instance_attributes(base):
            found.setdefault(member, f"attribute {name}.{member}")
        for member, value in vars(base).items():
            if is_public(member, value):
                found[member] = describe(f"{name}.{member}", value)
    hidden = {"__init__", "__new__"} if name in HANDED_OUT else set()
    return [found[member] for member in sorted(found.keys() - hidden)]


def facts(module_name: str) -> Iterator[str]:
    module = importlib.import_module(module_name)
    exported = {name: getattr(module, name) for name in module.__all__}
    for name, value in sorted(exported.items()):
        if not isinstance(value, type):
            yield describe(name, value)
            continue
        bases = [
            base.__name__
            for base in value.__mro__[1:]
            if base in exported.values() or (base.__module__ == "builtins" and base is not object)
        ]
        yield f"class {name}({', '.join(bases)})"
        yield from members(name, value)


if __name__ == "__main__":
    print(*facts(sys.argv[1]), sep="\n")
