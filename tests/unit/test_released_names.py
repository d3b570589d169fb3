"""Programs that were written against the first release still import what they did."""

import importlib
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import pytest

from ballast.files import documents
from ballast.old_names import MOVED, RENAMED

RELEASED = Path(__file__).parents[1] / "data" / "released-names.txt"


def test_every_released_name_imports_in_a_new_interpreter():
    done = subprocess.run([sys.executable, "-W", "error", RELEASED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("old", "today"), MOVED.items())
def test_an_old_module_is_the_same_object_as_todays(old, today):
    assert importlib.import_module(f"ballast.{old}") is importlib.import_module(f"ballast.{today}")


@pytest.mark.parametrize("module", RENAMED)
def test_an_old_name_is_the_same_object_as_todays(module):
    imported = importlib.import_module(f"ballast.{module}")
    for old, new in RENAMED[module].items():
        owner, dot, _ = old.rpartition(".")
        assert attrgetter(old)(imported) is attrgetter(owner + dot + new)(imported)


def test_documents_are_still_parsed_from_bytes():
    assert documents.parse(data=b"a: b\n---\n---\nc: d\n") == [{"a": "b"}, {"c": "d"}]
