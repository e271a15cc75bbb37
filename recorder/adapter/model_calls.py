"""One request to a model: it is allowed by the log, and then ends in one response or one failure."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, Self, TypeVar

import anyio

from firstcause.projections.drafts import Sent
from firstcause.recorder.awaiting import to_the_end
from firstcause.recorder.failures import Error
from firstcause.recorder.outcomes import Cancelled
from firstcause.recorder.replies import Reply
from firstcause.recorder.run import AsyncRun, Run

AnyRun = TypeVar("AnyRun", Run, AsyncRun)


@dataclass
class _ModelCall(Generic[AnyRun]):
    run: AnyRun
    provider: str | None = None
    model: str | None = None
    _: KW_ONLY
    params: dict[str, Any] | None = None
    context: Any = None
    preceded_by: Sequence[Sent] = ()
    """Your own `x.*` events, to be stored in the request's commit."""
    explain: Callable[[BaseException], Error] | None = None
    """Gives the failure behind an exception, for a framework that wraps or hides it."""
    text: list[str] = field(default_factory=list, init=False)
    """Add each piece of a streamed answer. A failure is stored with what had arrived."""
    request_id: str | None = field(default=None, init=False)
    # An outcome names no step: parallel requests get the same one, and each response must count.
    step: int | None = field(default=None, init=False)
    has_ended: bool = field(default=False, init=False)

    def _request(self) -> dict[str, Any]:
        return {
            "provider": self.provider,
            "model": self.model,
            "params": self.params,
            "context": self.context,
            "preceded_by": self.preceded_by,
        }

    def _failure(self, error: Error) -> dict[str, Any]:
        self.has_ended = True
        if self.explain and isinstance(error, BaseException):
            error = self.explain(error)
        is_an_interruption = isinstance(error, BaseException) and not isinstance(error, Exception)
        return {
            "error": {"code": "cancelled"} if is_an_interruption or isinstance(error, Cancelled) else error,
            "partial": {"content": "".join(self.text)} if any(self.text) else None,
            "request_id": self.request_id,
        }


class ModelCall(_ModelCall[Run]):
    """A `with` block starts it, and records an exception as its failure. Callbacks use the methods."""

    def start(self) -> int:
        """Returns the step. Raises `Paused` or `Cancelled` if the model is not to be asked now."""
        if self.step is None:
            self.step = self.run.model_requested(**self._request())
        return self.step

    def responded(self, response: Any = None, /, **fields: Any) -> Reply:
        """As `Run.model_responded`: a reply that cannot be used is a failure, and raises `Failed`."""
        self.has_ended = True
        return self.run.model_responded(response, **fields)

    def failed(self, error: Error) -> None:
        """Does nothing once the call has ended."""
        if not self.has_ended:
            self.run.model_failed(**self._failure(error))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self.failed(error)


class AsyncModelCall(_ModelCall[AsyncRun]):
    """`ModelCall` for asyncio."""

    async def start(self) -> int:
        if self.step is None:
            self.step = await self.run.model_requested(**self._request())
        return self.step

    async def recorded(self) -> Reply | None:
        """In a replay, what to use in place of asking the model. A recorded failure raises `Failed`."""
        if (stand_in := self.run._held.stand_in) is None:
            return None
        await self.start()
        self.has_ended = True  # a replay that stops here is no failure of the model's
        reply = await to_the_end(lambda: stand_in.reply("openai", None))
        if reply and reply.error:
            await self.responded(reply)
        self.has_ended = False
        return reply

    async def responded(self, response: Any = None, /, **fields: Any) -> Reply:
        self.has_ended = True
        return await self.run.model_responded(response, **fields)

    async def failed(self, error: Error) -> None:
        if not self.has_ended:
            with anyio.CancelScope(shield=True):  # anyio cancels a task again at every wait
                await self.run.model_failed(**self._failure(error))

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            await self.failed(error)
