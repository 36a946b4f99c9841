"""Digests of values and code, so that a cached result is never served after either has changed."""

import copyreg
import dis
import hashlib
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ood.cache import sources
from ood.cache.sources import Import
from ood.errors import UserError
from ood.paths import get_cache_directory, hash_file

LOCAL_WEIGHTS_PREFIX = "local-dir:"  # timm's name for a model in a directory
SCALAR_TYPES = (type(None), bool, int, float, complex, str, type(...))
METHOD_TYPES = (FunctionType, classmethod, staticmethod, property)


class UncacheableError(Exception):
    """A value has no fingerprint, so a result that depends on it must not be cached."""


def hash_value(value: Any) -> str:
    """Return a digest of the type and state of `value`, or raise `UncacheableError`.

    A `Path` counts by its name and contents, and `local-dir:PATH` by the weights in that directory.
    """
    return Hasher().hash(value)


def hash_code(function: Callable) -> str:
    """Return a digest of `function` and of all the code that it uses from `ood` and the user's files."""
    return Hasher().hash(function)


def hash_module_state(function: Callable) -> dict[str, str]:
    """Return a digest of each module, and each variable or class of the user's modules, that `function` uses.

    A worker gets these by importing, and everything else from the pickled function.
    """
    hasher = Hasher()
    try:
        hasher.hash(function)
        return hasher.source_digests | {
            name: hash_value(value) for name, value in hasher.module_values.items()
        }
    except UncacheableError:
        return {}


def hash_named_files(value: Any) -> dict[str, str]:
    """Return a digest of each file that a string in `value`, or in the user's code that it reaches, names.

    Such a file may be an output, so it cannot be part of a key. Callers store with a result the digests that
    the computation left unchanged, and reuse the result only while those are current.
    """
    hasher = Hasher()
    with suppress(UncacheableError):
        hasher.hash(value)
    return _hash_existing_files(hasher.strings)


def select_unchanged_files(digests: dict[str, str]) -> dict[str, str]:
    """Return the items of `digests`, a result of `hash_named_files`, that are still current."""
    return dict(digests.items() & _hash_existing_files(digests).items())


def _hash_existing_files(names: Iterable[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        with suppress(OSError):  # the computation cannot read such a file either
            if (path := find_existing_path(name)) and path.is_file():
                digests[name] = hash_file(path)
    return digests


class Hasher:
    """Reduce a value to its parts, recursively, and hash those. An instance hashes one value.

    With `include_locations`, a path also counts by its directory, and so does a string that is a path.
    """

    def __init__(self, include_locations: bool = False) -> None:
        self.include_locations = include_locations
        self.devices: set[torch.device] = set()  # of the tensors in the value
        self.strings: set[str] = set()  # those in the value that may name a file
        self.source_digests: dict[str, str] = {}  # by module
        self.module_values: dict[str, Any] = {}  # those of the user's modules, by qualified name
        self._imports: set[Import] = set()
        self._visited: dict[int, tuple[Any, bytes]] = {}  # holding each value stops its id from being reused
        self._is_library = cache(sources.is_library)

    def hash(self, value: Any) -> str:
        try:
            digest = self._hash(value)
            self.source_digests = sources.hash_sources(self._imports)
            return self._hash([digest, self.source_digests]).hex()[:32]
        except UserError:
            raise
        except Exception as error:  # a `__reduce__` method may raise any type
            raise UncacheableError(
                f"The result is not cached, because an input has no fingerprint: {error}"
            ) from error

    def _hash(self, value: Any, depth: int = 0) -> bytes:
        if type(value) in (bytes, bytearray, memoryview):
            digest = hashlib.sha256(f"{type(value).__name__}:".encode())
            digest.update(value)
            return digest.digest()
        if type(value) is str and not value.isidentifier():
            self.strings.add(value)
        if type(value) in SCALAR_TYPES and not self._find_named_path(value):
            return hashlib.sha256(f"scalar:{value!a}".encode()).digest()
        if id(value) not in self._visited:
            self._visited[id(value)] = value, hashlib.sha256(b"cycle:%d" % depth).digest()
            digests = [self._hash(part, depth + 1) for part in self._get_parts(value)]
            if type(value) in (set, frozenset):
                digests.sort()
            self._visited[id(value)] = value, hashlib.sha256(b"parts:" + b"".join(digests)).digest()
        return self._visited[id(value)][1]

    def _get_parts(self, value: Any) -> list[Any]:
        """Return what identifies `value`: its type, followed by its state."""
        value_type = type(value)
        if value_type in (list, tuple, set, frozenset):
            return [value_type, *value]
        if value_type in (dict, MappingProxyType):
            return [value_type, *value.items()]
        if value_type is str:
            return ["named path", value.encode(errors="surrogatepass"), self._find_named_path(value)]
        if value_type in (np.ndarray, np.memmap):
            contents = value.tolist() if value.dtype.hasobject else value.ravel().view(np.uint8).data
            return ["array", repr(value.dtype), value.shape, contents]
        match value:
            case Tensor():
                return self._get_tensor_parts(value)
            case nn.Module():
                return [value_type, _get_module_state(value)]
            case Path():
                name = os.fsencode(value.absolute() if self.include_locations else value.name)
                return ["path", name, _hash_path_contents(value.expanduser())]
            case FunctionType():
                return self._get_function_parts(value)
            case type():
                return self._get_class_parts(value)
            case ModuleType():
                return self._get_reference_parts(value.__name__, "")
            case CodeType():
                return self._get_code_parts(value)
            case MethodType():
                return [value_type, value.__func__, value.__self__]
            case classmethod() | staticmethod():
                return [value_type, value.__func__]
            case property():
                return [value_type, value.fget, value.fset]
            case CellType():
                return [value_type] if value == CellType() else [value_type, value.cell_contents]
            case weakref.ref():
                return [value_type, value()]
        return self._get_pickled_parts(value)

    def _get_pickled_parts(self, value: Any) -> list[Any]:
        """Use the pickle protocol, which covers dataclasses, mappings, data frames and estimators."""
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # a global name
            module = getattr(value, "__module__", None) or type(value).__module__
            return [*self._get_reference_parts(module, reduced), getattr(value, "__wrapped__", None)]
        return [type(value), *reduced[:3], *(list(items or ()) for items in reduced[3:5])]

    def _get_tensor_parts(self, tensor: Tensor) -> list[Any]:
        self.devices.add(tensor.device)
        # NumPy has no bfloat16, so the elements are viewed as bytes.
        elements = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        contents = elements.as_strided([elements.numel()], [1]).view(torch.uint8).numpy().data
        gradient = tensor.grad if tensor.is_leaf else None
        description = f"{tensor.dtype} {tuple(tensor.shape)} {tensor.device} {tensor.requires_grad}"
        return [type(tensor), description.encode(), contents, gradient]

    def _find_named_path(self, value: Any) -> Path | list[Path] | None:
        """Return the weight files, or the existing path, that the string `value` names."""
        if type(value) is not str:
            return None
        if value.lower().startswith(LOCAL_WEIGHTS_PREFIX):
            directory = Path(os.path.expanduser(value[len(LOCAL_WEIGHTS_PREFIX) :]))  # noqa: PTH111
            return sorted(path for path in directory.glob("*") if path.is_file())
        # An identifier inside a value is the name of an attribute or an option, even if a directory shares it.
        return find_existing_path(value) if self.include_locations and not value.isidentifier() else None

    def _get_reference_parts(self, module: str, name: str) -> list[Any]:
        """Identify a library's object by the library's version, and any other by its module's source."""
        version = None
        if self._is_library(module):
            version = getattr(sys.modules.get(module.partition(".")[0]), "__dict__", {}).get("__version__")
        else:
            self._imports.add(Import(module))
        return ["reference", f"{module} {name} {version}".encode()]

    def _get_function_parts(self, function: FunctionType) -> list[Any]:
        module = function.__globals__.get("__name__", "")
        parts = self._get_reference_parts(module, function.__code__.co_qualname)
        is_package_code = self._is_library(module) or module.partition(".")[0] == "ood"
        if is_package_code and self._is_library(function.__module__ or "") and _is_importable(function):
            return parts
        parts += [function.__code__, function.__defaults__, function.__kwdefaults__, function.__closure__]
        if is_package_code:
            return parts
        return [*parts, self._get_global_variables(function, module), vars(function)]

    def _get_global_variables(self, function: FunctionType, module: str) -> dict[str, Any]:
        """Return the global variables that a user's function reads."""
        instructions = list(_walk_instructions(function.__code__))
        names = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        variables = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
        variables.pop("__file__", None)
        if _is_user_module(module):
            variables |= self._get_module_variables(module, variables)
        attributes = {each.argval for each in instructions if each.opname == "LOAD_ATTR"}
        modules = [value.__name__ for value in variables.values() if isinstance(value, ModuleType)]
        for parent in modules:  # `ood.metrics.evaluate` reaches a submodule through attributes
            modules += [child for name in attributes if (child := f"{parent}.{name}") in sys.modules]
        self._imports.update(map(Import, modules))
        for parent in sorted(filter(_is_user_module, modules)):  # `config.rate` may have been reassigned
            members = self._get_module_variables(parent, attributes)
            variables |= {f"{parent}.{name}": value for name, value in members.items()}
        return variables

    def _get_module_variables(self, module_name: str, variable_names: Iterable[str]) -> dict[str, Any]:
        """Return the current values of a module's variables, with lazy imports resolved.

        A path becomes a string, because a constant such as the project's root is not an input as a whole.
        """
        module = sys.modules.get(module_name)
        names = sorted(getattr(module, "__dict__", {}).keys() & {*variable_names} - {"__file__"})
        values = {name: getattr(module, name) for name in names}
        values = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
        self.module_values |= {f"{module_name}.{name}": value for name, value in values.items()}
        return values

    def _get_code_parts(self, code: CodeType) -> list[Any]:
        """Return the signature and instructions, without the file name, line numbers and docstring."""
        instructions = [(each.opname, each.argval) for each in dis.get_instructions(code)]
        module = ""
        for operation, argument in instructions:
            if operation == "IMPORT_NAME":
                self._imports.add(Import(module := argument))
            elif operation == "IMPORT_FROM":
                self._imports.add(Import(module, argument))
        variadic_flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        signature = code.co_varnames, code.co_argcount, code.co_kwonlyargcount, variadic_flags
        return [CodeType, signature, instructions, code.co_exceptiontable]

    def _get_class_parts(self, cls: type) -> list[Any]:
        parts = self._get_reference_parts(cls.__module__, cls.__qualname__)
        if self._is_library(cls.__module__) and (cls.__module__ == "builtins" or _is_importable(cls)):
            return parts
        if cls.__module__.partition(".")[0] == "ood" and _is_importable(cls):
            return parts
        # A user's class, or one from a function body. Python's own bookkeeping attributes are left out.
        members = {
            name: member
            for name, member in sorted(vars(cls).items())
            if not name.startswith(("__annotate", "_abc_"))
            and (not name.endswith("__") or isinstance(member, METHOD_TYPES))
        }
        if _is_user_module(cls.__module__):
            self.module_values[f"{cls.__module__}.{cls.__qualname__}"] = cls
        return [*parts, cls.__bases__, members]


def find_existing_path(text: str) -> Path | None:
    """Return `text` as a path if that exists. Strings such as "" and "/" are taken as plain text."""
    path = os.path.expanduser(text)  # noqa: PTH111 (pathlib raises for an unknown user or a long name)
    return Path(path) if text.strip("./\\~") and os.path.exists(path) else None  # noqa: PTH110


def _is_user_module(module: str) -> bool:
    return module.partition(".")[0] not in ("__main__", "ood") and bool(sources.find_editable_source(module))


def _hash_path_contents(path: Path, ancestors: tuple[Path, ...] = ()) -> Any:
    if path.is_file():
        return hash_file(path)
    if not path.exists() or path.resolve() in ancestors:  # the second is a cycle of symbolic links
        return None
    if get_cache_directory().resolve().is_relative_to(path.resolve()):
        raise ValueError(f"{path} contains the cache directory")
    ancestors += (path.resolve(),)
    return [
        (os.fsencode(child.name), _hash_path_contents(child, ancestors)) for child in sorted(path.iterdir())
    ]


def _get_module_state(module: nn.Module) -> list[tuple[str, Any]]:
    """Return every attribute: weights, buffers, submodules, training mode, hooks and plain values."""
    state = dict(vars(module))
    # Hooks are stored under ids from a global counter. Only the order of the ids matters.
    hook_tables = {name: state[name] for name in _get_hook_table_names() if name in state}
    hook_ids = sorted({hook_id for table in hook_tables.values() for hook_id in table})
    for name, table in hook_tables.items():
        state[name] = [(hook_ids.index(hook_id), hook) for hook_id, hook in table.items()]
    return [(name, value) for name, value in sorted(state.items()) if name not in hook_tables or value]


@cache
def _get_hook_table_names() -> list[str]:
    return [name for name in vars(nn.Module()) if "_hooks" in name]


def _is_importable(definition: Any) -> bool:
    found = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _walk_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_instructions(constant)
