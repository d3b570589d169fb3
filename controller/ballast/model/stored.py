"""The versioned formats that Ballast keeps in ConfigMaps: state, report, history and overrides."""

import base64
import gzip
import re
import zlib
from collections.abc import Mapping
from typing import Generic, TypeVar

import msgspec

from ballast.model import names
from ballast.model.history import History
from ballast.model.messages import BallastError
from ballast.model.report import Report
from ballast.model.settings import Override
from ballast.model.state import State

T = TypeVar("T")

# A ConfigMap's megabyte can inflate to a gigabyte. The largest fleet needs a tenth of this.
MAX_INFLATED_BYTES = 48 * 2**20
# A document has this version only if it holds a ShardRanges, and otherwise version 1.
WITH_RANGES = "1.1"
_RANGES = b'"allowedShards":{'
_DAMAGE = (KeyError, ValueError, EOFError, RecursionError, zlib.error, msgspec.DecodeError)
_GZIP = 16 + zlib.MAX_WBITS
# Once decoded, an object or a value takes many times its bytes. The largest fleet has a third as
# many as these limits.
MAX_OBJECTS, MAX_VALUES = 300_000, 2_000_000
# Version 1 spells out each list of allowed shards, however long, so those values do not count.
_SHARD_LIST = re.compile(rb'"allowedShards":\[[0-9,]*')

# Release 4fa6961 stored some reasons under "laterReason", right after a stand-in under "reason".
_STAND_IN = re.compile(rb'"reason":"\w+","laterReason"')


def _too_large(text: bytes) -> bool:
    """Return whether decoding this JSON could take more memory than any real fleet needs."""
    if len(text) > MAX_INFLATED_BYTES or text.count(b"{") > MAX_OBJECTS:
        return True
    return text.count(b",") > MAX_VALUES and _SHARD_LIST.sub(b"", text).count(b",") > MAX_VALUES


class StoredFormat(Generic[T]):
    """One JSON document in a ConfigMap, gzipped where a large fleet would not fit in 1 MiB."""

    def __init__(self, configmap: str, key: str, kind: type[T], remedy: str) -> None:
        self.configmap, self.key, self.kind, self.remedy = configmap, key, kind, remedy
        self.zipped = key.endswith(".gz")
        self.version = "1"

    def encode(self, value: T) -> dict[str, dict[str, str]]:
        """Return the data and the binaryData of a ConfigMap that holds the value."""
        text = msgspec.json.encode(value)
        if not self.zipped:
            return {"data": {"version": self.version, self.key: msgspec.json.format(text).decode()}}
        # A document that `decode` would refuse is left uncompressed, so that its saving fails.
        level = 0 if _too_large(text) else 3
        packed = base64.b64encode(gzip.compress(text, compresslevel=level, mtime=0)).decode()
        version = WITH_RANGES if _RANGES in text else self.version
        return {"data": {"version": version}, "binaryData": {self.key: packed}}

    def _inflated(self, packed: bytes) -> bytes:
        stream = zlib.decompressobj(_GZIP)
        text = stream.decompress(packed, MAX_INFLATED_BYTES + 1)
        if _too_large(text):
            limit = f"{MAX_INFLATED_BYTES // 2**20} MiB, or holds more values than a fleet can"
            raise BallastError(f"its {self.key} inflates to more than {limit}. {self.remedy}")
        if not stream.eof:
            raise EOFError
        return _STAND_IN.sub(b'"reason"', text)

    def decode(self, entries: Mapping[str, str]) -> T:
        """Return the value in a ConfigMap's data and binaryData, or raise BallastError."""
        if (version := entries.get("version")) not in (None, self.version, WITH_RANGES):
            raise BallastError(
                f"it has format version {version!r}, and this release reads {self.version}. "
                "Use the release of Ballast that wrote it, or a later one."
            )
        try:
            text = entries[self.key].encode()
            if self.zipped:
                text = self._inflated(base64.b64decode(text))
            return msgspec.json.decode(text, type=self.kind)
        except _DAMAGE as error:
            raise BallastError(f"its {self.key} is missing or damaged. {self.remedy}") from error


STATE = StoredFormat(
    names.STATE_CONFIGMAP,
    "state.json.gz",
    State,
    "Restore it from a backup, or delete it and Ballast starts afresh.",
)
REPORT = StoredFormat(
    names.REPORT_CONFIGMAP, "report.json.gz", Report, "Delete it, and Ballast writes it again."
)
HISTORY = StoredFormat(
    names.HISTORY_CONFIGMAP, "history.json.gz", History, "Delete it, and Ballast starts another."
)
OVERRIDES = StoredFormat(
    names.OVERRIDES_CONFIGMAP,
    "overrides.json",
    tuple[Override, ...],
    "Delete it, and set the overrides again with `ballast override`.",
)
