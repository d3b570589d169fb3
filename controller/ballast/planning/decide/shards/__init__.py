"""The stages that look at the controller: how many shards there are, and how each is."""
