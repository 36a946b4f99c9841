"""Check that the known, unknown and validation image sets of a study share no class."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations, product
from pathlib import Path

from ood.data import datasets
from ood.data.image_files import list_subdirectories
from ood.data.selection import find_directory, find_split_directory, parse_selection
from ood.errors import UserError

type NamedSet = tuple[str, str]  # the name of a parameter, and one image set that it lists


def check_disjoint_image_sets(known: Sequence[NamedSet], unknown: Sequence[NamedSet]) -> None:
    """Raise `UserError` if an `unknown` set shares a class with a `known` set or with another `unknown` set.

    No image is read. A set that cannot be found is skipped, and is reported when it is loaded.
    """
    if not unknown:
        return
    known_classes = [(entry, _locate_classes(entry[1], ["train", "test"])) for entry in known]
    unknown_classes = [(entry, _locate_classes(entry[1], ["test"])) for entry in unknown]
    for (first, first_classes), (second, second_classes) in [
        *product(known_classes, unknown_classes),
        *combinations(unknown_classes, 2),
    ]:
        shared = _find_contained(first_classes, second_classes) | _find_contained(
            second_classes, first_classes
        )
        if shared:
            names = sorted({path.name for path in shared}, key=lambda name: (len(name), name))
            raise UserError(
                f"{first[0]}={first[1]!r} and {second[0]}={second[1]!r} must not overlap, but they share the "
                f"classes {', '.join(names[:10])}{', ...' if len(names) > 10 else ''}."
            )


def _locate_classes(name: str, splits: list[str]) -> set[Path]:
    """Return each class's resolved directory, or for a named data set the relative path `dataset/label`."""
    source, class_range = parse_selection(name)
    locations: set[Path] = set()
    for split in splits:
        with suppress(UserError):
            if source in datasets.list_dataset_names():
                # The embedded digits are MNIST's.
                dataset = "mnist" if source == datasets.EMBEDDED else source
                labels = datasets.get_class_labels(source)
                return {
                    Path(dataset, str(label))
                    for label in labels
                    if class_range is None or label in class_range
                }
            root = find_split_directory(find_directory(source), split)
            classes = list_subdirectories(root)
            selected = (
                (classes or [root]) if class_range is None else classes[class_range.start : class_range.stop]
            )
            locations.update(path.resolve() for path in selected)
    return locations


def _find_contained(paths: set[Path], containers: set[Path]) -> set[Path]:
    return {path for path in paths if not containers.isdisjoint([path, *path.parents])}
