"""Answers questions about every row by looking only at those that changed since the last table."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Generic, TypeVar, TypeVarTuple

Row = TypeVar("Row")
Value = TypeVar("Value")
Given = TypeVarTuple("Given")

# By the function that made it: what else that was given, and its values.
_Columns = dict[object, tuple[object, Mapping[str, Any]]]


class Table(Generic[Row]):
    """Its rows never change, and nor does anything that it has returned."""

    def __init__(
        self,
        rows: Mapping[str, Row],
        earlier: "Table[Row] | None" = None,
        changed: Collection[str] = (),
    ) -> None:
        """`changed` names each row that the earlier table lacks, or has in another form."""
        self.rows, self._changed = rows, changed
        self._columns: _Columns = {}
        self._inherited: _Columns = earlier._columns if earlier else {}
        before = earlier.rows if earlier else {}
        added = sum(name not in before for name in changed)
        self._gone = before.keys() - rows.keys() if len(before) + added > len(rows) else set()

    def column(
        self, compute: Callable[[Row, *Given], Value | None], *given: *Given
    ) -> Mapping[str, Value]:
        """Its results but for None, in no set order. It may read nothing but its arguments."""
        return self._made(compute, given, lambda row: compute(row, *given))

    def where(self, test: Callable[[Row], object]) -> dict[str, Row]:
        """In the table's order. The test may read nothing but the row."""
        return self.among(self._made(test, None, lambda row: True if test(row) else None))

    def among(self, names: Iterable[str]) -> dict[str, Row]:
        """Those that have a row, in the table's order."""
        found = [name for name in names if name in self.rows]
        if len(found) > 1:
            found.sort(key=self._positions.__getitem__)
        return {name: self.rows[name] for name in found}

    @functools.cached_property
    def _positions(self) -> Mapping[str, int]:
        return dict(zip(self.rows, range(len(self.rows)), strict=True))

    def _made(
        self, function: Callable[..., object], given: object, of: Callable[[Row], Value | None]
    ) -> Mapping[str, Value]:
        if function.__closure__ or function.__defaults__ or not inspect.isfunction(function):
            raise TypeError(f"{function.__qualname__} can read a value that is not its argument")
        # Unlike a lambda, its code is the same object from one table to the next.
        key = id(function.__code__)
        if (kept := self._columns.get(key)) and kept[0] == given:
            return kept[1]
        kept, values = self._inherited.pop(key, None), dict[str, Value]()
        names: Iterable[str] = self.rows
        if kept and kept[0] == given:
            values, names = dict(kept[1]), self._changed
            for name in self._gone:
                values.pop(name, None)
        for name in names:
            if (value := of(self.rows[name])) is None:
                values.pop(name, None)
            else:
                values[name] = value
        self._columns[key] = given, values
        return values
