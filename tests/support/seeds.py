"""Seeds for the tests that play histories. HISTORY_BATCHES makes the run longer."""

import os

import pytest


def in_batches(size):
    """Run the test once for each batch, with that batch's `seeds`."""
    batches = range(int(os.environ.get("HISTORY_BATCHES", "1")))
    seeds = [range(batch * size, (batch + 1) * size) for batch in batches]
    return pytest.mark.parametrize("seeds", seeds, ids=map(str, batches))
