"""The real operator, with one function that fails or stalls for as long as a file says so."""

import sys
from pathlib import Path

from tests.support.waiting import eventually

_PROGRAM = """
import importlib, pathlib, sys, time
folder, module, name = pathlib.Path(sys.argv.pop(1)), sys.argv.pop(1), sys.argv.pop(1)
module = importlib.import_module(module)
real = getattr(module, name)

def sabotaged(*args):
    if (folder / "fail").exists():
        raise ZeroDivisionError("as the test asked")
    result = real(*args)
    if (folder / "stall").exists() and (result.writes or result.application_moves):
        turn = folder / f"stalled-{len(list(folder.glob('stalled-*')))}"
        turn.touch()
        while (folder / "stall").exists() and not turn.read_text():
            time.sleep(0.02)
    return result

setattr(module, name, sabotaged)
from ballast.cli.main import main
main()
"""


class Sabotage:
    """Use it as `start_operator(program=sabotage.program)`. Only decisions with writes stall."""

    def __init__(self, folder, module="ballast.operator.loop", name="decide"):
        self.folder = Path(folder)
        self.program = (sys.executable, "-c", _PROGRAM, folder, module, name)
        self.fail, self.stall = self.folder / "fail", self.folder / "stall"

    def stalled(self, number=0):
        """Waits until that decision is made and held. Writing to the result lets it go."""
        turn = self.folder / f"stalled-{number}"
        eventually(lambda: turn.exists())
        return turn
