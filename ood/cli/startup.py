"""Interpreter settings that shorten the imports of the processes that the commands start."""

import gc
import sys


def speed_up_imports() -> None:
    # Importing PyTorch would trigger three full collections, which take half a second and free almost nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    # jsonschema would spend a second building this optional package's parsers, which no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
