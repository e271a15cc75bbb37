"""Overhears what a provider tells a framework's model, which keeps too little of it to judge the reply."""

from collections.abc import AsyncIterator, Callable
from functools import cache
from inspect import iscoroutinefunction
from typing import Any, Generic, TypeVar

from firstcause.projections.providers.finishes import ENDED_EARLY
from firstcause.recorder.replies import ProviderError, Reply, as_dict, reply_of
from firstcause.recorder.streams import Gathered

Model = TypeVar("Model")


class Overheard(Generic[Model]):
    """One request. Ask `model` in place of the original, with which it shares all its state.

    `fetches` names the methods by which the framework's models get the provider's own response or stream.
    """

    def __init__(self, model: Model, fetches: tuple[str, ...]) -> None:
        self.model = model
        self._whole: Any = None
        self._chunks: Gathered | None = None
        original: Any = type(model)
        if kind := _overhearing(original, fetches):
            listener = self.model = object.__new__(kind)
            listener.__dict__, listener._overheard = vars(model), self

    def hear(self, fetched: Any) -> Any:
        if isinstance(fetched, tuple):  # an empty response to fill, and the stream of a chat completion
            return fetched[0], self._listening_to(fetched[1])
        if hasattr(fetched, "__aiter__") and type(fetched).__module__.partition(".")[0] == "openai":
            return self._listening_to(fetched)
        self._whole, self._chunks = as_dict(fetched), None
        return fetched

    def _listening_to(self, stream: Any) -> "_Stream":
        chunks = self._chunks = Gathered()

        def add(chunk: Any) -> None:
            try:
                chunks.add(chunk)
            except ProviderError as error:  # whether to raise is the framework's to say
                chunks.add({"choices": [{"error": {"code": error.code, "message": str(error)}}]})

        return _Stream(stream, add)

    def reply(self) -> Reply | None:
        """None for a model of another kind."""
        if self._chunks:
            return self._chunks.reply() if self._chunks.is_complete else Reply(error=ENDED_EARLY)
        match self._whole:
            case {"choices": [_, *_]} | {"output": list()} | {"error": dict()}:
                return reply_of(self._whole)
        return None


class _Stream:
    def __init__(self, inner: Any, hear: Callable[[Any], None]) -> None:
        self._inner, self._hear, self._iterator = inner, hear, aiter(inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    async def __aenter__(self) -> "_Stream":
        await self._inner.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> Any:
        return await self._inner.__aexit__(*error)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        chunk = await anext(self._iterator)
        self._hear(chunk)
        return chunk


@cache
def _overhearing(kind: Any, fetches: tuple[str, ...]) -> Any:
    def overhear(name: str) -> Any:
        async def fetch(self: Any, *args: Any, **keywords: Any) -> Any:
            return self._overheard.hear(await getattr(kind, name)(self, *args, **keywords))

        return fetch

    methods = {name: overhear(name) for name in fetches if iscoroutinefunction(getattr(kind, name, None))}
    return type(kind.__name__, (kind,), {"__slots__": ("_overheard",), **methods}) if methods else None
