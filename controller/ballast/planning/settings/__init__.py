"""What a cluster's owner asks for: each value as it was typed, and which source wins."""
