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
import sys
from contextlib import contextmanager
from pathlib import Path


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
        """Each decision so far: the Secrets that it would write, and its problems' reasons."""
        return _read(self._made)

    def heard(self, plural):
        """How many changes of this kind the operator's watches have taken in."""
        return _read(self._heard).count(plural)

    def install(self):
        """In the operator's process. The real decision and the real watches do the work."""
        from ballast.operator import loop, publisher, revalidate

        # So that no test depends on how soon it gets to look.
        publisher.GIVE_WAY_SECONDS = revalidate.QUICK_SECONDS = 600
        choose, watches = loop.choose, loop.Watches

        def slow_choose(*args):
            decision = choose(*args)
            writes = [name for write in decision.writes for name in write.secrets]
            problems = [problem.reason for problem in decision.report().problems]
            _append(self._made, {"writes": writes, "problems": problems})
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

        loop.choose, loop.Watches = slow_choose, telling_watches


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
