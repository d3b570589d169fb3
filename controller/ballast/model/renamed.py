"""Lets a record be built with the names that its fields had in an earlier release."""

from typing import Any

from msgspec import StructMeta

from ballast.old_names import todays_keywords


class TakesOldKeywords(StructMeta):
    def __call__(cls, *args: Any, **keywords: Any) -> Any:
        return super().__call__(*args, **todays_keywords(cls, keywords))
