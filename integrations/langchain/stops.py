"""Takes a pause, a cancellation or a refusal past middleware that retries."""

from langgraph.errors import GraphBubbleUp


class RunStops(GraphBubbleUp):
    """Raised in a stop's place. LangChain's middleware neither retries this kind, nor makes text of it."""


def disguised(stop: Exception) -> Exception:
    return stop if isinstance(stop, GraphBubbleUp) else RunStops(str(stop))
