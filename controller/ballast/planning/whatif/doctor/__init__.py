"""`ballast doctor`: the operator's own problems, each with its evidence and its fix."""
