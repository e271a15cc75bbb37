"""Workers that are forked from one warm process."""

import gc
import os
import signal
import traceback

DONE, BROKE, KILLED = 0, 1, -signal.SIGKILL


def fork(work):
    """Returns the id of a process that exits with the status that `work` returns."""
    if pid := os.fork():
        return pid
    status = BROKE
    try:
        gc.disable()  # a collection would copy every page that it looks at
        status = work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def end_of(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
