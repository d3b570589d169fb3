"""`ballast`, with one decision that keeps the CPU busy for as long as a test wants.

    slow = SlowDecision(tmp_path)
    start_operator(program=slow.program)
    slow.catch("writes")                # the next decision that has any
    ...                                 # give it a reason to decide
    with slow.under_way():
        ...                             # its snapshot is taken, and its answer is not in yet

The two processes talk through files in the folder.
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

# A variable of the environment: the seconds between two reads of the watch of Applications.
EVENT_PAUSE = "TEST_EVENT_PAUSE_SECONDS"


class SlowDecision:
    def __init__(self, folder):
        self.program = (sys.executable, "-P", __file__, folder)
        self._wanted, self._busy = folder / "wanted", folder / "busy"
        self._made, self._heard = folder / "made", folder / "heard"

    def catch(self, field):
        """Slow down the next decision in which this field is not empty."""
        draft = self._wanted.with_suffix(".draft")
        draft.write_text(field)
        draft.rename(self._wanted)

    @contextmanager
    def under_way(self):
        from tests.support.waiting import eventually

        eventually(self._busy.exists)
        try:
            yield
        finally:
            self._busy.unlink()

    def made(self):
        """Each decision so far: the Secrets it would write, its problems, and apps by cluster."""
        return _read(self._made)

    def heard(self, plural):
        """How many changes of this kind the operator's watches have taken in."""
        return _read(self._heard).count(plural)

    def install(self):
        """In the operator's process. The real decision and the real watches do the work."""
        from ballast.kube import reflector

        # The loop derives its debounce from this when it is imported.
        if pause := os.environ.get(EVENT_PAUSE):
            reflector.EVENT_PAUSE_SECONDS = float(pause)
        from ballast.operator import loop

        decide, watches = loop.decide, loop.Watches

        def slow_decide(snapshot, *args):
            decision = decide(snapshot, *args)
            writes = [name for write in decision.writes for name in write.secrets]
            problems = [problem.reason for problem in decision.report.problems]
            apps = {cluster.name: cluster.tally.apps for cluster in snapshot.clusters}
            _append(self._made, {"writes": writes, "problems": problems, "apps": apps})
            if self._wanted.exists() and getattr(decision, self._wanted.read_text()):
                self._wanted.rename(self._busy)
                while self._busy.exists():
                    sum(n * n for n in range(200_000))
            return decision

        def telling_watches(api, on_record, *args):
            def tell(kind, before, after):
                on_record(kind, before, after)
                _append(self._heard, kind.plural)

            return watches(api, tell, *args)

        loop.decide, loop.Watches = slow_decide, telling_watches


def _append(path, value):
    with path.open("a") as file:
        file.write(json.dumps(value) + "\n")


def _read(path):
    # The last piece is empty, or a line that is still being written.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


if __name__ == "__main__":
    from ballast.cli.main import main

    SlowDecision(Path(sys.argv.pop(1))).install()
    main()
