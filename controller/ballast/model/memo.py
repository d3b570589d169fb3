"""Spares the work for whatever has not changed since the last turn of the loop."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Input = TypeVar("Input")
Result = TypeVar("Result")


class Memo(Generic[Input, Result]):
    """The last result under each name. Inputs are compared, so they must never be changed."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Input, Result]] = {}

    def find(self, name: object, given: Input) -> Result | None:
        kept = self._kept.get(name)
        # Put again, so that no older, equal input is kept alive beside today's.
        return self.put(name, given, kept[1]) if kept and kept[0] == given else None

    def put(self, name: object, given: Input, result: Result) -> Result:
        self._kept[name] = given, result
        return result

    def get(self, name: object, given: Input, compute: Callable[[Input], Result]) -> Result:
        result = self.find(name, given)
        return self.put(name, given, compute(given)) if result is None else result

    def keep_only(self, names: Iterable[object]) -> None:
        for name in self._kept.keys() - names:
            del self._kept[name]
