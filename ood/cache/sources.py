"""Find and hash the source files that a module depends on, without importing any of them."""

import ast
import hashlib
import pkgutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

import ood
from ood.errors import UserError
from ood.paths import is_library_path


class Import(NamedTuple):
    module: str
    member: str = "*"  # the name in `from module import member`; "*" stands for the whole module


class ParsedSource(NamedTuple):
    digest: str
    imports: list[tuple[str, Import]]  # each with the name that it binds
    only_reexports: bool
    constants: dict[str, Any]  # the upper-case names that are assigned a literal or arithmetic on literals


def hash_sources(imports: Iterable[Import]) -> dict[str, str]:
    """Return a digest for each editable module that `imports` reach, directly or through other modules.

    Imports inside functions and lazy imports count. Of a module that only re-exports names, such as a
    package's `__init__`, only the imported name is followed.
    """
    digests: dict[str, str] = {}
    pending, visited = set(imports), set()
    while pending:
        visited.add(current := pending.pop())
        module, member = current
        dependencies = [] if member == "*" else [Import(f"{module}.{member}")]  # it may be a submodule
        if path := find_editable_source(module):
            if ood.IMPORTED_AT < path.stat().st_mtime <= time.time():
                raise UserError(f"{path} was edited after Python started. Restart the kernel and run again.")
            package = module if path.stem == "__init__" else module.rpartition(".")[0]
            source = _parse_source(path.read_bytes(), package)
            digests[module] = source.digest + _describe_reassigned_constants(module, source.constants)
            follow_all = member == "*" or not source.only_reexports
            dependencies += [each for name, each in source.imports if follow_all or name in (member, "*")]
        pending |= set(dependencies) - visited
    return dict(sorted(digests.items()))


def _describe_reassigned_constants(module: str, constants: dict[str, Any]) -> str:
    """Return those `constants` of one of this package's modules that a program has assigned other values."""
    variables = getattr(sys.modules.get(module), "__dict__", {}) if module.startswith("ood.") else {}
    return "".join(
        f" {name}={variables[name]!r}"
        for name, value in constants.items()
        if repr(variables.get(name, value)) != repr(value)
    )


def find_editable_source(module: str) -> Path | None:
    """Return the source file of `module` if it is part of `ood` or of the user's own code."""
    spec = _find_spec(module)
    if not spec or not spec.origin or not spec.origin.endswith(".py"):
        return None
    path = Path(spec.origin).resolve()
    return None if is_library_path(path) else path


def is_library(module: str) -> bool:
    """Return whether `module` is part of Python or of an installed distribution other than this one."""
    top_level = module.partition(".")[0]
    if top_level in ("ood", "__main__") or not (spec := _find_spec(module) or _find_spec(top_level)):
        return False
    if spec.origin in ("built-in", "frozen"):
        return True
    locations = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(is_library_path(Path(location).resolve()) for location in locations)


def _find_spec(module: str) -> ModuleSpec | None:
    """Locate `module`. Unlike `importlib.util.find_spec`, this does not import its parent packages."""
    parent = module.rpartition(".")[0]
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    if not parent:
        return find_spec(module) if module else None
    locations = getattr(_find_spec(parent), "submodule_search_locations", None) or []
    specs = [
        spec
        for finder in map(pkgutil.get_importer, locations)
        if finder and (spec := finder.find_spec(module))
    ]
    if regular_specs := [spec for spec in specs if spec.origin]:
        return regular_specs[0]
    # A namespace package has no file, and may span several directories.
    namespace = ModuleSpec(module, None)
    namespace.submodule_search_locations = [
        path for spec in specs for path in spec.submodule_search_locations or []
    ]
    return namespace if specs else None


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


@lru_cache(maxsize=1024)
def _parse_source(source: bytes, package: str) -> ParsedSource:
    """Hash the syntax tree, in which comments, layout and docstrings have no part."""
    tree = _DocstringRemover().visit(ast.parse(source))
    digest = hashlib.sha256(ast.dump(tree).encode()).hexdigest()
    imports, only_reexports = list(_find_imports(tree, package)), all(map(_is_reexport, tree.body))
    return ParsedSource(digest, imports, only_reexports, _evaluate_constants(tree))


def _evaluate_constants(tree: ast.Module) -> dict[str, Any]:
    """Run the top-level assignments that use no name, call or set, whose order would vary."""
    variables: dict[str, Any] = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            nodes = ast.walk(statement.value)
            if not any(isinstance(node, ast.Name | ast.Call | ast.Lambda | ast.Set) for node in nodes):
                with suppress(Exception):
                    exec(compile(ast.Module([statement], []), "<constants>", "exec"), {}, variables)
    return {name: value for name, value in variables.items() if name.isupper()}


def _is_reexport(statement: ast.stmt) -> bool:
    match statement:
        case ast.ImportFrom() | ast.Assign(targets=[ast.Name("__all__" | "__lazy_modules__")]):
            return True
    return False


def _find_imports(tree: ast.Module, package: str) -> Iterator[tuple[str, Import]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield "*", Import(alias.name)
                if not alias.asname:  # `import a.b` also gives access to the members of `a`
                    yield "*", Import(alias.name.partition(".")[0])
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((alias.asname or alias.name, Import(module, alias.name)) for alias in node.names)
