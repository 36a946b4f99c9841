"""The types that a notebook's parameters can declare, and conversion from command-line text.

Every rule is part of a type's `Annotated` metadata, so it holds under any alias and inside any other type.
"""

import os
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from enum import Enum, auto
from itertools import pairwise, product
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError, ValidationInfo

from ood.data import get_class_labels
from ood.data.clusters import Shape
from ood.data.disjoint_sets import check_disjoint_image_sets
from ood.errors import UserError, make_unknown_name_error
from ood.experiments.choices import Activation as Activation
from ood.experiments.choices import Architecture, Control, Description, Pooling, Variant
from ood.experiments.choices import Optimiser as Optimiser
from ood.experiments.choices import ResNetName as ResNetName

MAX_LIST_LENGTH = 10_000
NULL_SPELLINGS = ("", "~", "null", "Null", "NULL", "None")
format_value = reprlib.Repr(maxstring=200).repr


class Marker(Enum):
    """Metadata that changes how a value is read or used, but not which values are valid."""

    ALLOWS_SPACES = auto()  # only commas separate such items in a list
    SINGLE_JOB = auto()  # one job covers the whole list, so a part of the list is a different job


def _check_unique(items: list[Any]) -> list[Any]:
    if duplicates := [item for item, count in Counter(items).items() if count > 1]:
        raise ValueError(f"It lists {duplicates[0]!r} twice")
    return items


def _check_name(name: str) -> str:
    """Names are written into reports and CSV files, so they must not look like markup or a formula."""
    if not re.fullmatch(r"[\w~./\\][\w ~./\\:()'&+@-]*", name):
        raise ValueError("Use letters, digits, spaces and ~ . / \\ : ( ) ' & + @ -, and start a path with ./")
    return name


def _assign_role(role: str) -> AfterValidator:
    """Return a validator that records its value under `role`, for the rules that span several parameters."""

    def record_value(value: Any, info: ValidationInfo) -> Any:
        if info.context:
            info.context["roles"][role].append((info.context["name"], value))
        return value

    return AfterValidator(record_value)


UNIQUE = AfterValidator(_check_unique)
NON_EMPTY = Field(min_length=1)

# Numbers
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Steps = Annotated[int, Field(ge=0, le=1_000_000)]
Repeats = Annotated[int, Field(ge=1, le=1000)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Digit = Annotated[int, Field(ge=0, le=9)]
Width = Annotated[int, Field(ge=1, le=4096)]
Channels = Annotated[int, Field(ge=1, le=256)]
Filters = Annotated[int, Field(ge=8, le=512, multiple_of=8)]
Batch = Annotated[int, Field(ge=1, le=1024)]
Side = Annotated[int, Field(ge=32, le=1024)]  # of an image, in pixels
Points = Annotated[int, Field(ge=50, le=20_000)]  # in a simulated cluster
Tuning = Annotated[int, Field(ge=20, le=5000)]  # images held out from each test set
Tests = Annotated[int, Field(ge=20, le=100_000)]  # test images
Distance = Annotated[float, Field(ge=0, le=1e6)]
Rate = Annotated[float, Field(gt=0, le=1)]
Share = Annotated[float, Field(gt=0, lt=1)]

# Names and data. An ImageSet is a name as in `ood.data.selection`. A Folder is any path: escape it for display.
Name = Annotated[str, Field(max_length=500, coerce_numbers_to_str=True), AfterValidator(_check_name)]
Folder = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), Marker.ALLOWS_SPACES]
Dataset = Annotated[str, _assign_role("dataset")]
Classes = Annotated[list[int], NON_EMPTY, UNIQUE, _assign_role("classes")]
ImageSet = Annotated[Name, Marker.ALLOWS_SPACES, _assign_role("known")]
UnknownSet = Annotated[Name, Marker.ALLOWS_SPACES, _assign_role("unknown")]
ImageSets = Annotated[list[UnknownSet], Field(min_length=1, max_length=20), UNIQUE, Marker.SINGLE_JOB]
OtherSets = Annotated[list[UnknownSet], Field(max_length=20), UNIQUE, Marker.SINGLE_JOB]

# Types that may be None. They need aliases, because papermill does not parse `X | None` in an annotation.
OptionalText = Folder | None
RunOption = Folder | None  # `profile` and `output_directory`, for which `ood run` has options of its own
OptionalImageSet = ImageSet | None
OptionalSize = Width | None
OptionalSide = Side | None
OptionalRepeats = Repeats | None
SideOrAuto = Side | Literal["auto"]

# Lists. Those called Other... may be empty.
Counts = Annotated[list[Count], NON_EMPTY, UNIQUE]
Widths = Annotated[list[Width], NON_EMPTY, UNIQUE]
Seeds = Annotated[list[Seed], NON_EMPTY, UNIQUE]
Backbones = Annotated[list[Name], NON_EMPTY, UNIQUE]
Poolings = Annotated[list[Pooling], NON_EMPTY, UNIQUE, Marker.SINGLE_JOB]
Architectures = Annotated[list[Architecture], NON_EMPTY, UNIQUE]
Injections = Annotated[list[Count | Literal["full"]], NON_EMPTY, UNIQUE]
Variants = Annotated[list[Variant], NON_EMPTY, UNIQUE]
Descriptions = Annotated[list[Description], NON_EMPTY, UNIQUE]
OtherInjections = Annotated[list[Count | Literal["full"]], UNIQUE]
OtherVariants = Annotated[list[Variant], UNIQUE]
OtherDescriptions = list[Description]
Controls = Annotated[list[Control], UNIQUE]
ClassIndices = Annotated[list[Steps], NON_EMPTY, UNIQUE, Marker.SINGLE_JOB]
OtherFilters = list[Filters]
OptionalRate = Rate | None
OtherRates = Annotated[list[Rate], UNIQUE]
OptionalSeeds = Seeds | None
OptionalOtherSeeds = list[Seed] | None
Shapes = list[Shape]


def check_parameters(namespace: dict[str, Any]) -> None:
    """Convert a notebook's parameters in place, since plain papermill passes `8,32` or `false` as text."""
    annotations = namespace["__annotations__"]
    values = {name: namespace[name] for name in annotations}
    types = {name: _resolve_type(annotation, namespace) for name, annotation in annotations.items()}
    namespace.update(convert_parameters(values, types))


def convert_parameters(values: Mapping[str, Any], annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `values` to their annotated types. Raise `UserError` for the first invalid name or value."""
    for name in values:
        if name not in annotations:
            raise make_unknown_name_error("parameter", name, annotations)
    roles: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    converted = {
        name: _convert_parameter(name, value, annotations[name], roles) for name, value in values.items()
    }

    labels_by_dataset = {dataset: get_class_labels(dataset) for _, dataset in roles["dataset"]}
    for (dataset, labels), (name, classes) in product(labels_by_dataset.items(), roles["classes"]):
        if missing := sorted(set(classes) - set(labels)):
            available = ", ".join(map(str, labels))
            raise UserError(f"Parameter {name!r}: {dataset} has no class {missing[0]}. It has {available}.")
    check_disjoint_image_sets(roles["known"], roles["unknown"])
    return converted


def is_divisible(annotation: Any) -> bool:
    """Return whether `annotation` is a list whose items are separate jobs."""
    parts = list(_flatten_type(_resolve_type(annotation)))
    return _find_item_type(parts) is not None and Marker.SINGLE_JOB not in parts


def list_choices(annotation: Any) -> list[Any]:
    """Return the values that `annotation`, or an item of it, accepts. The list is empty if any value may do."""
    parts = list(_flatten_type(_resolve_type(annotation)))
    parts = list(_flatten_type(_find_item_type(parts) or parts[0]))
    return list(get_args(parts[0])) if get_origin(parts[0]) is Literal and len(parts) == 1 else []


def _convert_parameter(
    name: str, value: Any, annotation: Any, roles: dict[str, list[tuple[str, Any]]]
) -> Any:
    if hasattr(value, "tolist"):  # an array, a tensor or one of their scalars
        value = value.tolist()
    try:
        declared_type = _resolve_type(annotation)
        parts = list(_flatten_type(declared_type))
        if NoneType in parts and (value is None or value in NULL_SPELLINGS):
            return None
        item_type = _find_item_type(parts)
        parsed = _parse_scalar(value, parts) if item_type is None else _parse_list(value, item_type)
        return TypeAdapter(declared_type).validate_python(parsed, context={"name": name, "roles": roles})
    except ValidationError as error:
        details = error.errors()[0]
        value, cause = details["input"], details["msg"].removeprefix("Value error, ")
    except ValueError as error:
        cause = str(error)
    raise UserError(f"Parameter {name!r} cannot be {format_value(value)}. {cause.removesuffix('.')}.")


def _resolve_type(annotation: Any, namespace: Mapping[str, Any] | None = None) -> Any:
    """Evaluate an annotation's source text, which belongs to a notebook that is about to run."""
    try:
        return eval(annotation, globals(), namespace) if isinstance(annotation, str) else annotation
    except NameError as error:
        raise UserError(f"The type {annotation} is not built in or in ood.parameters: {error}.") from None


def _flatten_type(declared_type: Any) -> Iterator[Any]:
    """Yield the alternatives and the metadata of a type, through aliases, unions and `Annotated`."""
    if isinstance(declared_type, TypeAliasType):
        yield from _flatten_type(declared_type.__value__)
    elif get_origin(declared_type) in (Annotated, Union, UnionType):
        for argument in get_args(declared_type):
            yield from _flatten_type(argument)
    else:
        yield declared_type


def _find_item_type(parts: list[Any]) -> Any | None:
    """Return the item type of the list or tuple among `parts`, or None if there is none."""
    sequences = [part for part in parts if (get_origin(part) or part) in (list, tuple)]
    return (get_args(sequences[0]) or [Any])[0] if sequences else None


def _is_numeric(parts: list[Any]) -> bool:
    return (int in parts or float in parts) and str not in parts and bool not in parts


def _parse_scalar(value: Any, parts: list[Any]) -> Any:
    """Correct the few cases in which pydantic's own conversion refuses or misreads a value."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool) and _is_numeric(parts):
        raise ValueError("It must be a number, not a boolean")
    if isinstance(value, str) and _is_numeric(parts):
        if re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d+", value):
            return float(value)  # 1e3 is a valid integer
        if float not in parts and re.fullmatch(r"[1-9]\d{0,2}([., ]\d{3})+", value):
            raise ValueError("Write an integer without a thousands separator")
    return value


def _parse_list(value: Any, item_type: Any) -> list[Any]:
    """Read `3`, `8,32`, `8 32`, `[8, 32]`, `0-4` or a Python collection as a list."""
    parts = list(_flatten_type(item_type))
    if value is None or value in NULL_SPELLINGS:
        return []
    entries: Iterable[Any]
    if isinstance(value, str):
        entries = _split_text(value, parts)
        if _is_numeric(parts):
            _check_unambiguous(value, item_type)
    else:
        entries = value if isinstance(value, list | tuple | range | Set) else [value]

    items: list[Any] = []
    for entry in entries:
        bounds = re.fullmatch(r"(\d+)(?:-|–|\.\.)(\d+)", entry) if isinstance(entry, str) else None
        if bounds and int in parts and _is_numeric(parts):
            first, last = map(int, bounds.groups())
            if first > last:
                raise ValueError(f"Write the range {entry} in ascending order")
            items += range(first, last + 1)[: MAX_LIST_LENGTH + 1]
        else:
            items.append(entry.tolist() if hasattr(entry, "tolist") else entry)
        if len(items) > MAX_LIST_LENGTH:
            raise ValueError(f"A list may have at most {MAX_LIST_LENGTH:,} items")
    for pair in pairwise(item for item in items if isinstance(item, str) and _is_numeric(parts)):
        if re.fullmatch(r"[1-9]\d{0,2},0\d\d", ",".join(pair)):
            raise ValueError("Write each number without a thousands separator")
    return [_parse_scalar(item, parts) for item in items]


def _split_text(text: str, parts: list[Any]) -> list[str]:
    """Split at commas, and also at spaces unless an item may contain them."""
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    keeps_spaces = Marker.ALLOWS_SPACES in parts or ("," in text and str in parts)
    unquoted = r"[^,\s](?:[^,]*[^,\s])?" if keeps_spaces else r"[^,\s]+"
    return ["".join(groups) for groups in re.findall(rf"""'([^']*)'|"([^"]*)"|({unquoted})""", text)]


def _check_unambiguous(text: str, item_type: Any) -> None:
    """Refuse `1,500` or `1 500` if it is valid both as one number and as two. Inside brackets it is a list."""
    for token in [*re.split(r",?\s+", text.strip()), *map(str.strip, text.split(","))]:
        if re.fullmatch(r"[1-9]\d{0,2}([,\s]\d{3})+", token):
            items = re.split(r"[,\s]", token)
            number = "".join(items)
            try:
                TypeAdapter(list[item_type]).validate_python([number, *items])
            except ValidationError:
                continue
            raise ValueError(
                f"Write {number} without a thousands separator, or the list as [{', '.join(items)}]"
            )
