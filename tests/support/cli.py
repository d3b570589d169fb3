"""The `ballast` command, run as a user runs it."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ballast.demo.processes import BALLAST, environment
from tests.support.warm import Forked


@dataclass(frozen=True)
class Result:
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def run_ballast(*args, kubeconfig, stdin="", code=0, env=None, cwd=None, seconds=90):
    """Run it with KUBECONFIG set. It must exit with `code`, unless that is None."""
    __tracebackhide__ = True
    run = _cold if env else _warm
    given = stdin.encode() if isinstance(stdin, str) else stdin
    ended, out, err = run(args, given, environment(kubeconfig) | (env or {}), cwd, seconds)
    result = Result(ended, out.decode(), err.decode())
    assert code in (None, result.code), f"exit {result.code}:\n{result.out}\n{result.err}"
    return result


def _cold(args, stdin, env, cwd, seconds):
    command = [*BALLAST, *map(str, args)]
    done = subprocess.run(
        command, input=stdin, env=env, cwd=cwd, capture_output=True, timeout=seconds
    )
    return done.returncode, done.stdout, done.stderr


def _warm(args, stdin, env, cwd, seconds):
    with tempfile.TemporaryDirectory() as folder:
        streams = given, out, err = [Path(folder, name) for name in ("in", "out", "err")]
        given.write_bytes(stdin)
        child = Forked(args, env, cwd, streams)
        with child.stdin:
            return child.wait(seconds), out.read_bytes(), err.read_bytes()
