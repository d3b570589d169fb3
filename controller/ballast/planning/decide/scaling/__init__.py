"""How many shards there should be, and the steps that get there."""
