"""The `ballast` command.

Each command is a function, and typer prints its docstring as its help. `ballast --help` imports
every command's module, so those modules import what is slow (asyncio, the Kubernetes client, kopf)
only inside the functions that need it.
"""
