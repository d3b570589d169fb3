"""The one loop: take a snapshot, decide, save the state, write, publish."""
