"""A mapping that tells what has changed in it, so that its reader need not walk all of it."""

from collections import UserDict
from collections.abc import Mapping
from typing import Self, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Followed(UserDict[K, V]):
    """It has one reader of its news."""

    def __init__(self) -> None:
        super().__init__()
        self._untold: set[K] = set()

    def __setitem__(self, key: K, value: V) -> None:
        self.data[key] = value
        self._untold.add(key)

    def __delitem__(self, key: K) -> None:
        del self.data[key]
        self._untold.add(key)

    def __ior__(self, other: Mapping[K, V]) -> Self:  # type: ignore[override,misc]
        # UserDict's own goes past __setitem__.
        self.update(other)
        return self

    def put(self, key: K, value: V | None) -> None:
        if value is None:
            self.pop(key, None)
        else:
            self[key] = value

    def news(self) -> dict[K, V | None]:
        """What has been set since the last call, with None for what has been taken out."""
        untold, self._untold = self._untold, set()
        return {key: self.data.get(key) for key in untold}

    def retell(self) -> None:
        """For a new reader, everything is news."""
        self._untold = set(self.data)
