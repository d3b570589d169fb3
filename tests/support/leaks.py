"""Looking for the marker credential."""

from base64 import b64encode

from tests.support.manifests import MARKER

# Base64 spells a text in three ways, by its offset. The ends depend on its neighbours.
_SPELLINGS = [MARKER, *(b64encode(b" " * n + MARKER.encode()).decode()[4:-4] for n in range(3))]


def leaks(anything):
    """Whether the marker is in a text, or in the printed form of an object, plain or in base64."""
    text = str(anything)
    return any(spelling in text for spelling in _SPELLINGS)
