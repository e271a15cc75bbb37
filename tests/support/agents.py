"""A scripted model, a bank, and a loop that works on a `Run` through either driver."""

import asyncio
import inspect
import threading
import time

from firstcause import Receipt, Reply, Tool


class ServiceError(Exception):
    def __init__(self, status, message="the service said no"):
        super().__init__(message)
        self.status_code = status


class Bank:
    """Does not deduplicate. Each attempt meets one of `troubles`: an error before, or a function after."""

    def __init__(self, *troubles):
        self.paid, self.attempts, self.troubles = [], [], list(troubles)

    def pay(self, cents: int, operation_id: str):
        self.attempts.append(operation_id)
        trouble = self.troubles.pop(0) if self.troubles else None
        if isinstance(trouble, BaseException):
            raise trouble
        self.paid.append(operation_id)
        if trouble:
            trouble()
        return {"paid": cents}

    def find(self, operation_id):
        return {"found": True} if operation_id in self.paid else None

    def tool(self, settle_s=0, **more):
        return Tool(self.pay, **{"effect": "write", "receipt": Receipt(self.find, settle_s), **more})


def time_out():
    raise TimeoutError


def call(id="c1", name="pay", **arguments):
    return {"id": id, "name": name, "arguments": arguments or ({"cents": 5} if name == "pay" else {})}


class Model:
    """Gives its answers in turn: text, calls or an error. Then it says "done"."""

    def __init__(self, *answers):
        self.answers, self.seen = list(answers), []

    def __call__(self, messages, **_):
        self.seen.append(messages)
        answer = self.answers.pop(0) if self.answers else "done"
        if isinstance(answer, BaseException):
            raise answer
        return Reply(tool_calls=answer) if isinstance(answer, list) else answer

    @property
    def results(self):
        return [message["content"] for message in self.seen[-1] if message["role"] == "tool"]


class ThroughAsyncio:
    """A `Run` whose every operation is that of its `AsyncRun`."""

    def __init__(self, run):
        self._run = run.aio
        self.is_driven_whole = getattr(run, "is_driven_whole", False)

    def __getattr__(self, name):
        found = getattr(self._run, name)
        if inspect.iscoroutinefunction(found):
            return lambda *args, **keywords: asyncio.run(found(*args, **keywords))
        return found

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        self.leave(error)


def whole(run):
    """Has `loop` below call `run.loop`."""
    run.is_driven_whole = True
    return run


def loop(run, create, parallel=False, **params):
    with run:
        if getattr(run, "is_driven_whole", False):
            return run.loop(create, parallel=parallel, **params)
        while run.run_tools(parallel=parallel):
            run.ask(create, **params)
        return run.complete()


def types(store, run_id="r"):
    return [event.type for event in store.events(run_id) if event.type != "error.classified"]


def eventually(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def once(condition, act):
    """Acts from another thread as soon as the condition holds."""
    threading.Thread(target=lambda: (eventually(condition), act()), daemon=True).start()
