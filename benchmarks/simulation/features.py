"""The moves that release 0.1.0 has no name for. They are left out when the simulation runs on it."""

import inspect

import firstcause

NOT_APPLIED = hasattr(firstcause, "NotApplied")
LOOP = hasattr(firstcause.Run, "loop")
REOPEN = hasattr(firstcause.Store, "reopen")
KEYS = "key" in inspect.signature(firstcause.Tool).parameters
WRITES = "writes" in inspect.signature(firstcause.Tool).parameters
MESSAGE_IDS = "message_id" in inspect.signature(firstcause.Run.say).parameters
FORKS = hasattr(firstcause.Store, "fork")
