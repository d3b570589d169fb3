"""The `ballast` command.

Each command is a function, and typer prints its docstring as its help. `ballast --help` imports
every command's module, so kopf and the Kubernetes client, which are slow to load, are imported only
where they are used.
"""
