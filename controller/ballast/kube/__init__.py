"""Everything that talks to the API server: credentials, watches, writes and the Lease."""
