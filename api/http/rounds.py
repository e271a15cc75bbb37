"""Blocking work for many requests at once, so that they share one trip to a thread and the database."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Question = TypeVar("Question")
Answer = TypeVar("Answer")

# The event loop takes so many turns to send a round's replies and read the requests that follow them.
# If the next round ran meanwhile, the threads would pass Python's lock back and forth at each system call.
_TURNS_BETWEEN = 4


@dataclass
class _Round(Generic[Question, Answer]):
    questions: list[Question] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    error: Exception | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Rounds(Generic[Question, Answer]):
    """Whoever asks while a round runs joins the next, so the answer is never older than the question."""

    def __init__(self, answer_all: Callable[[list[Question]], list[Answer]]) -> None:
        self._answer_all = answer_all
        self._thread = ThreadPoolExecutor(1, "firstcause-rounds")
        self._next: _Round[Question, Answer] | None = None
        self._running: asyncio.Task[None] | None = None

    async def ask(self, question: Question) -> Answer:
        joined = self._next = self._next or _Round()
        place = len(joined.questions)
        joined.questions.append(question)
        self._running = self._running or asyncio.create_task(self._run())
        await joined.done.wait()
        if joined.error:
            raise joined.error
        return joined.answers[place]

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while asked := self._next:
            self._next = None
            try:
                asked.answers = await loop.run_in_executor(self._thread, self._answer_all, asked.questions)
            except Exception as error:
                asked.error = error
            asked.done.set()
            for _ in range(_TURNS_BETWEEN):
                await asyncio.sleep(0)
        self._running = None
