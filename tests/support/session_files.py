"""Writes lines as Claude Code and Codex do."""

import json
from datetime import UTC, datetime, timedelta
from uuid import UUID

BEGAN = datetime(2026, 3, 1, 9, tzinfo=UTC)


def at(seconds):
    return BEGAN + timedelta(seconds=seconds)


def written(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8")
    return path


class ClaudeCodeLog:
    """Each line is a second after the one before."""

    def __init__(self, session="s1", start=0, **fields):
        self.lines, self.start = [], start
        self.fields = {"sessionId": session, "isSidechain": False, "cwd": "/shop", **fields}

    def add(self, type, **fields):
        second = self.start + len(self.lines)
        parent = self.lines[-1]["uuid"] if self.lines else None
        line = {"type": type, "uuid": f"{self.fields['sessionId']}-{second}", "parentUuid": parent}
        self.lines.append(line | {"timestamp": at(second).isoformat()} | self.fields | fields)
        return self

    def user(self, content, **fields):
        return self.add("user", message={"role": "user", "content": content}, **fields)

    def block(self, reply, block, output_tokens=5):
        usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": output_tokens}
        message = {"id": f"msg_{reply}", "model": "claude-sonnet-4-5", "content": [block], "usage": usage}
        return self.add("assistant", message=message, requestId=f"req_{reply}")

    def says(self, reply, text, output_tokens=5):
        return self.block(reply, {"type": "text", "text": text}, output_tokens)

    def calls(self, reply, call, name, output_tokens=5, **arguments):
        return self.block(
            reply, {"type": "tool_use", "id": call, "name": name, "input": arguments}, output_tokens
        )

    def result(self, call, content, is_error=False):
        return self.user(
            [{"type": "tool_result", "tool_use_id": call, "content": content, "is_error": is_error}]
        )


def uuid7(seconds):
    return str(UUID(int=int(at(seconds).timestamp() * 1000) << 80 | 0x7000 << 64 | 0x8 << 60))


class CodexLog:
    def __init__(self, start=0, **header):
        self.lines, self.start, self.id, self.total = [], start, uuid7(start), 0
        self.add("session_meta", id=self.id, timestamp=at(start).isoformat(), cwd="/shop", **header)

    def add(self, kind, /, **payload):
        timestamp = at(self.start + len(self.lines)).isoformat()
        self.lines.append({"timestamp": timestamp, "type": kind, "payload": payload})
        return self

    def event(self, type, **fields):
        return self.add("event_msg", type=type, **fields)

    def item(self, type, **fields):
        return self.add("response_item", type=type, **fields)

    def user(self, text):
        turn = uuid7(self.start + len(self.lines))
        self.event("task_started", turn_id=turn).add("turn_context", turn_id=turn, model="gpt-5-codex")
        self.item("message", role="user", content=[{"type": "input_text", "text": text}])
        return self.event("user_message", message=text)

    def says(self, text):
        self.event("agent_message", message=text)
        return self.item("message", role="assistant", content=[{"type": "output_text", "text": text}])

    def calls(self, call, name="shell", **arguments):
        return self.item("function_call", call_id=call, name=name, arguments=json.dumps(arguments))

    def result(self, call, output):
        return self.item("function_call_output", call_id=call, output=output)

    def counts(self, tokens):
        """With 0, it repeats the count before."""
        self.total += tokens
        last = {"input_tokens": tokens or 1, "cached_input_tokens": tokens // 2, "output_tokens": 7}
        info = {"total_token_usage": {"input_tokens": self.total}, "last_token_usage": last}
        return self.event("token_count", info=info)
