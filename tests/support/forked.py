"""What a fork of `warm` does. It imports none of Ballast, so that the command does so itself."""

import os
import runpy
import subprocess
import sys


def become_ballast(args, env, cwd, streams, watcher, tether):
    os.setsid()
    subprocess.run(["/bin/sh", "-c", watcher], stdin=tether)
    for number, (path, mode) in enumerate(zip(streams, ("rb", "ab", "ab"), strict=True)):
        with path.open(mode) as file:
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    tether.send(os.getpid())
    with open(0) as sys.stdin:
        sys.argv[1:] = args
        runpy.run_module("ballast", run_name="__main__", alter_sys=True)
