"""The real programs that the demo and the tests run, fetched once from conda-forge and cached."""

import asyncio
import fcntl
import importlib.util
import os
from pathlib import Path

from ballast.model.messages import BallastError

KUBERNETES_VERSION = "1.34.3"
# Each program's conda-forge package and version. A suffix after @ tells two versions apart.
PACKAGES = {
    "etcd": ("etcd", "3.4.16"),
    "kube-apiserver": ("kubernetes-server", KUBERNETES_VERSION),
    "kube-controller-manager": ("kubernetes-server", KUBERNETES_VERSION),
    "kubectl": ("kubernetes-client", KUBERNETES_VERSION),
    "helm": ("kubernetes-helm", "4.2.0"),
    "helm@3": ("kubernetes-helm", "3.19.0"),
}


def cache_folder() -> Path:
    """Return the folder that holds everything fetched."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ballast"


def find_binary(program: str) -> Path | None:
    """Return the program's path in KUBEBUILDER_ASSETS, or else in the cache, or else None."""
    assets = os.environ.get("KUBEBUILDER_ASSETS")
    if assets and Path(assets, program).is_file():
        return Path(assets, program).absolute()
    return _cached_path(program) if (_prefix(program) / ".complete").exists() else None


def binary(program: str) -> Path:
    """Return the path of a program in PACKAGES, and fetch it first if need be.

    Several processes may call this at once: a file lock lets only one of them fetch.
    """
    if found := find_binary(program):
        return found
    if importlib.util.find_spec("rattler") is None:
        raise BallastError(
            f"Fetching {program} needs Ballast's `demo` extra. In a checkout, run `make demo` or "
            "`pip install '.[demo]'`; or set KUBEBUILDER_ASSETS to a folder that has it."
        )
    prefix = _prefix(program)
    prefix.mkdir(parents=True, exist_ok=True)
    with (cache_folder() / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not find_binary(program):
            spec = "==".join(PACKAGES[program])
            try:
                asyncio.run(_install(spec, prefix))
            except Exception as error:  # rattler's errors have no narrower base class.
                raise BallastError(
                    f"Could not fetch {spec} from conda-forge: {error}. Check the network, or "
                    f"set KUBEBUILDER_ASSETS to a folder that has {program}."
                ) from error
            (prefix / ".complete").touch()
    return _cached_path(program)


def _cached_path(program: str) -> Path:
    return _prefix(program) / "bin" / program.partition("@")[0]


def _prefix(program: str) -> Path:
    """Return the conda environment into which the program's package is installed."""
    return cache_folder() / "-".join(PACKAGES[program])


async def _install(spec: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache_folder() / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=cache_folder() / "packages", show_progress=False
    )
