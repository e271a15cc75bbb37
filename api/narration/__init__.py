"""Runs in plain words, for the command line and the console. Escape what it returns to show it."""

from firstcause.api.narration.calls import asks_for_a_result, has_expired, is_being_run
from firstcause.api.narration.events import Tone, arguments_of, brief, call_words, summary, tone
from firstcause.api.narration.steps import CallStory, Passage, passages
from firstcause.api.narration.tree import Branch, CauseTree, Origin, Row, cause_tree, rows, trace_origin
from firstcause.api.narration.usage import cost_words, dollars, rounded, spent_words
from firstcause.api.narration.words import (
    advice,
    counted,
    error_title,
    next_words,
    status_tone,
    status_words,
)
from firstcause.api.narration.writes import cut_off_words, writes_in_doubt

__all__ = [
    "Branch",
    "CallStory",
    "CauseTree",
    "Origin",
    "Passage",
    "Row",
    "Tone",
    "advice",
    "arguments_of",
    "asks_for_a_result",
    "brief",
    "call_words",
    "cause_tree",
    "cost_words",
    "counted",
    "cut_off_words",
    "dollars",
    "error_title",
    "has_expired",
    "is_being_run",
    "next_words",
    "passages",
    "rounded",
    "rows",
    "spent_words",
    "status_tone",
    "status_words",
    "summary",
    "tone",
    "trace_origin",
    "writes_in_doubt",
]
