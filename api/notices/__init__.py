"""Tells people when a run needs them or fails."""

from firstcause.api.notices.notice import Notice
from firstcause.api.notices.notifier import Notifier, Report

__all__ = ["Notice", "Notifier", "Report"]
