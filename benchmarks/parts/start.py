"""A short command from start to finish, against importing its two largest libraries.

Each is a whole process, started from bytecode.
"""

import functools
import os
import subprocess
import sys
import tempfile

from benchmarks.contenders.ours import Firstcause
from benchmarks.figures import Figures, Setting, Table, interleaved, seconds
from benchmarks.places import SQLITE
from benchmarks.work import some_steps
from tests.support.service import COMMAND

_OURS = "`firstcause state RUN`"
# `import pydantic` alone loads next to nothing until a name is asked of it.
_IMPORTS = "import sqlalchemy; from pydantic import BaseModel"


def measure(setting: Setting) -> Figures:
    with setting.places.empty(SQLITE) as target, tempfile.TemporaryDirectory() as bytecode:
        writer = Firstcause(target)
        writer.write("run", some_steps(50))
        writer.close()
        commands = {
            _OURS: [COMMAND, "state", "run", "--db", target],
            f"`{_IMPORTS}`": [sys.executable, "-c", _IMPORTS],
        }
        # Both run from bytecode, as they do after pip has installed them. The first run writes it.
        cached = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        run = functools.partial(subprocess.run, check=True, stdout=subprocess.DEVNULL, env=cached)
        for command in commands.values():
            run(command)
        trials = {
            name: functools.partial(seconds, functools.partial(run, command))
            for name, command in commands.items()
        }
        times = interleaved(trials, setting.scaled(15, 3))
    figures = Figures(table=Table(subject="Milliseconds"))
    for name, time in times.items():
        figures.table.put(name, SQLITE, time * 1000)
    ratio = times[_OURS] / times[f"`{_IMPORTS}`"]
    figures.aim(f"Time of {_OURS}, against importing SQLAlchemy and pydantic", SQLITE, ratio, "at most", 1.5)
    return figures
