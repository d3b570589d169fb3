"""Every request to the API server: watches, writes and the Lease."""
