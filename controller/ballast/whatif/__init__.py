"""The answers of the commands that change nothing, and the plan of `ballast release`."""
