"""Read a notebook's parameters and profiles without running it, and resolve the values for a run."""

import ast
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ood.errors import UserError, make_unknown_name_error
from ood.parameters import convert_parameters
from ood.paths import NOTEBOOKS


class Parameter(NamedTuple):
    annotation: str
    default: Any
    meaning: str


@dataclass(frozen=True)
class Notebook:
    path: Path
    title: str
    chapter: str  # selects the profiles; a user's copy inherits it in its metadata
    parameters: dict[str, Parameter]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: parameter.default for name, parameter in self.parameters.items()}

    @property
    def profiles(self) -> dict[str, dict[str, Any]]:
        """Each profile's `cost` and `values`."""
        by_chapter = yaml.safe_load((NOTEBOOKS / "profiles.yml").read_bytes())
        return by_chapter.get(self.chapter, {"quick": {"cost": "the notebook's defaults", "values": {}}})

    def values(self, profile: str, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the defaults, overridden by `profile` and then by `changes`, converted and validated."""
        profiles = self.profiles
        if profile not in profiles:
            raise make_unknown_name_error("profile", profile, profiles)
        annotations = {name: parameter.annotation for name, parameter in self.parameters.items()}
        values = {**self.defaults, **profiles[profile]["values"], **(changes or {})}
        return convert_parameters(values, annotations)


def list_chapters() -> dict[str, Path]:
    return {path.stem: path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}


def open_notebook(name: str) -> Notebook:
    """Open a chapter by its name, or any notebook by its path."""
    path = Path(name) if name.endswith(".ipynb") else list_chapters().get(name)
    if path is None:
        raise make_unknown_name_error(
            "notebook", name, list_chapters(), "Or give the path of an .ipynb file."
        )
    try:
        content = json.loads(path.read_bytes())
        cells = [("".join(cell["source"]), cell["metadata"].get("tags", [])) for cell in content["cells"]]
        source = "\n".join(text for text, tags in cells if "parameters" in tags)
        tree, metadata = ast.parse(source), content["metadata"]
    except (OSError, ValueError, KeyError, TypeError, SyntaxError, RecursionError) as error:
        raise UserError(f"Cannot read the notebook {path}: {error}") from error
    parameters = dict(_parse_parameter(statement, source) for statement in tree.body)
    parameters = {name: each for name, each in parameters.items() if each.annotation != "RunOption"}
    chapter = metadata.get("ood", {}).get("chapter", "")
    return Notebook(path.resolve(), metadata.get("title", path.stem), chapter, parameters)


def _parse_parameter(statement: ast.stmt, source: str) -> tuple[str, Parameter]:
    """Parse `name: type = literal  # meaning`. A derived value would not follow an overridden one."""
    line = source.splitlines()[(statement.end_lineno or statement.lineno) - 1]
    error = UserError(f"The parameters cell may contain only 'name: type = literal', not: {line.strip()}")
    match statement:
        case ast.AnnAssign(target=ast.Name(name), annotation=node, value=ast.expr() as value):
            annotation = ast.unparse(node)
        case ast.Assign(targets=[ast.Name(name)], value=value):
            annotation = ""
        case _:
            raise error
    try:
        default = ast.literal_eval(value)
    except ValueError:
        raise error from None
    return name, Parameter(annotation or _infer_annotation([default]), default, line.partition("  # ")[2])


def _infer_annotation(values: Iterable[Any]) -> str:
    """Return the union of the types of `values`, with the item types of any collections among them."""
    annotations = set()
    for value in values:
        match value:
            case None:
                annotations.add("Any")
            case list():
                annotations.add(f"list[{_infer_annotation(value)}]")
            case tuple():
                annotations.add(f"tuple[{_infer_annotation(value)}, ...]")
            case dict():
                annotations.add(f"dict[{_infer_annotation(value)}, {_infer_annotation(value.values())}]")
            case _:
                annotations.add(type(value).__name__)
    return " | ".join(sorted(annotations)) or "Any"
