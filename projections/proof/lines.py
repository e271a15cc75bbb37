"""An export's lines: one for each event, with all that its hash covers, and a last one that counts them."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StringConstraints, ValidationError

from firstcause.eventstore import bodies, codec
from firstcause.eventstore.clock import to_micros, to_time
from firstcause.eventstore.errors import describe
from firstcause.eventstore.events import Count, Name
from firstcause.eventstore.records import ENVELOPE, MAX_SEQ, Record, envelope_of, upcast
from firstcause.eventstore.signals import Frozen
from firstcause.projections.proof.chain import MALFORMED, Chain, Damaged
from firstcause.projections.proof.views import Digest
from firstcause.projections.secrets.redaction import REDACTED, mask

END = "firstcause_export"

# What JSON leaves raw, though a terminal acts on it or an editor breaks or turns the line at it.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_LINE_END = re.compile(r'"run_length": ?\d+}\s*\Z')
_ENVELOPE_CHARACTERS = 2**20
# Their facts have keyed digests of their arguments, their error or a person's answer.
_DIGESTED = {
    *("model.responded", "approval.requested", "decision.recorded", "tool.started"),
    *("write.known", "write.inherited", "tool.failed", "model.failed", "run.failed"),
}
_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode

Position = Annotated[int, Field(ge=1, le=MAX_SEQ)]


class _Strict(Frozen):
    model_config = ConfigDict(strict=True)


class _Part(_Strict):
    """Content with its salt, or else its digest."""

    data: Any = None
    data_text: str | None = None
    salt: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")] | None = None
    digest: Digest | None = None


class _EventLine(_Part):
    tenant: Name
    run_id: Name
    seq: Position
    id: Name
    type: Name
    version: Count
    step: Count | None
    tool_call_id: Name | None
    request_id: Name | None
    caused_by: Name | None
    at: str | None
    recorded_at: str
    recorded_by: Name | None
    tool: Name | None
    provider: Name | None
    model: Name | None
    category: Name | None
    actor: Name | None
    late: bool
    facts: dict[str, Any]
    facts_text: str | None = None
    withheld: Literal["credential"] | None = None
    restricted: _Part | None = None
    digest_keys: list[Digest] | Literal["withheld"] | None = None
    children: list[Name] | None = None
    hash: Digest
    run_length: Position


class _EndLine(_Strict):
    firstcause_export: Annotated[int, Field(ge=1, le=1)]
    runs: int
    events: int
    digest: Digest


def is_event_line(value: Any) -> bool:
    return isinstance(value, dict) and "run_length" in value and "hash" in value


def is_end_line(value: Any) -> bool:
    return isinstance(value, dict) and END in value


def is_within_event_size(text: str) -> bool:
    """Whether this is the line of an event that is small enough, however many arrays and objects it has.

    Release 0.1.0 did not count those, and its exports must stay readable.
    """
    if not _LINE_END.search(text[-100:]):
        return False
    # `data_text` repeats the data, with its quotes escaped.
    return len(text) <= codec.MAX_EVENT_BYTES * (3 if '"data_text"' in text else 1) + _ENVELOPE_CHARACTERS


def to_line(
    record: Record,
    run_length: int,
    *,
    restricted: bool,
    withhold_credentials: bool,
    withhold_content: bool = False,
    digest_keys: Sequence[str] = (),
    children: list[str] | None = None,
) -> str:
    """No hash covers `children` or `digest_keys`, from which the run's id may have been made."""
    fields = dict(zip(ENVELOPE, envelope_of(record), strict=True))
    fields["at"] = None if record.at is None else _time_text(record.at)
    fields["recorded_at"] = _time_text(record.recorded_at)
    fields |= _readable("facts", record.facts_json) if record.facts_json else {"facts": {}}
    content = _part_of(bodies.as_written(record.content))
    # Masking would break the hash, so all of such content is left out.
    if withhold_content or (withhold_credentials and _holds_a_credential(record, content.get("data"))):
        content = {**_digest_of(record.content), "withheld": "credential"}
    fields |= content
    if record.restricted is not None:
        fields["restricted"] = (_part_of if restricted else _digest_of)(record.restricted)
    if children is not None:
        fields["children"] = children
    if digest_keys:
        fields["digest_keys"] = "withheld" if withhold_credentials else list(digest_keys)
    return as_line({**fields, "hash": record.hash.hex(), "run_length": run_length})


def _holds_a_credential(record: Record, data: Any) -> bool:
    return bodies.has_masked_copy(record.content) or bool(mask(data) != data)


def digests_a_credential(record: Record) -> bool:
    """Whether its facts confirm a guess at a credential, to whoever has the run's key."""
    if "as_sent" in record.facts:  # of an error, before the secrets that it quoted were taken out
        return True
    if record.type not in _DIGESTED or (text := bodies.text_of(record.content)) is None:
        return False
    # An error's fingerprint is of the text that was sent.
    was_redacted = "sig" in record.facts and REDACTED.encode() in text
    return was_redacted or _holds_a_credential(record, codec.loads(text))


def as_line(value: Any) -> str:
    text = _compact(value)
    if not text.isascii() or "\x7f" in text:
        text = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text + "\n"


def _part_of(body: bytes) -> dict[str, Any]:
    text, salt = bodies.text_of(body), bodies.salt_of(body)
    if text is None or salt is None:
        return _digest_of(body)
    return {**_readable("data", text), "salt": salt.hex()}


def _digest_of(body: bytes) -> dict[str, Any]:
    return {"digest": bodies.digest_of(body).hex()}


def _readable(name: str, text: bytes) -> dict[str, Any]:
    """The hash covers bytes, and encoders spell some numbers differently: then the bytes go along."""
    value = codec.loads(text)
    return {name: value} if _compact(value).encode() == text else {name: value, f"{name}_text": text.decode()}


def _hashed_text(value: Any, text: str | None) -> bytes:
    if text is not None and _compact(json.loads(text)) != _compact(value):
        raise ValueError("a value and its exact text differ")
    return (text or _compact(value)).encode()


def _body_of(part: _Part) -> bytes:
    given = part.model_fields_set & {"data", "data_text", "salt", "digest"}
    if part.digest and given == {"digest"}:
        return bodies.withheld(bytes.fromhex(part.digest)).stored
    if not part.salt or "data" not in given or "digest" in given:
        raise ValueError("expected data and salt, or a digest alone")
    return bodies.new_body(_hashed_text(part.data, part.data_text), bytes.fromhex(part.salt)).stored


def _time_text(micros: int) -> str:
    return to_time(micros).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _micros_of(text: str) -> int:
    try:
        micros = to_micros(datetime.fromisoformat(text))
        if _time_text(micros) == text:
            return micros
    except MALFORMED:
        pass
    raise ValueError("expected a time like 2026-12-31T10:00:00.000000Z")


def from_line(value: Any) -> tuple[Record, int]:
    """The event as a store holds it, and the length of its run. Raises `Damaged`; checks no hash."""
    try:
        line = _EventLine.model_validate(value)
        envelope = {name: getattr(line, name) for name in ENVELOPE}
        envelope["at"] = None if line.at is None else _micros_of(line.at)
        envelope["recorded_at"] = _micros_of(line.recorded_at)
        record = Record(**envelope, facts=line.facts, hash=bytes.fromhex(line.hash), content=_body_of(line))
        if line.facts or line.facts_text is not None:
            record.facts_json = _hashed_text(line.facts, line.facts_text)
        if line.withheld and not line.digest:
            raise ValueError("content that is withheld has only a digest")
        record.restricted = _body_of(line.restricted) if line.restricted else None
        upcast(record)
    except MALFORMED as error:
        cause = describe(error) if isinstance(error, ValidationError) else "a value is of the wrong form"
        cause = str(error) if type(error) is ValueError else cause
        raise Damaged(*place_of(value), f"not an event of an export: {cause}") from None
    return record, line.run_length


def place_of(value: Any) -> tuple[str | None, int | None]:
    """The run and seq that a line claims, if it is well enough formed to claim any."""
    run_id, seq = (value.get("run_id"), value.get("seq")) if isinstance(value, dict) else (None, None)
    named = isinstance(run_id, str) and codec.is_plain_text(run_id)
    return run_id if named else None, seq if type(seq) is int and 0 < seq <= MAX_SEQ else None


class RunLines:
    """Checks the lines of one run: each against its hash, and that all are there."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self._length = 0

    def read(self, value: Any) -> Record:
        record, length = from_line(value)
        self.chain.add(record, excused=bool(value.get("withheld")))
        self._length = self._length or length
        if length != self._length or record.seq > length:
            raise self.chain.damaged(record.seq, "the run's lines disagree about its length")
        return record

    def finish(self) -> None:
        if self.chain.seq < self._length:
            detail = f"the event is missing: the run was exported with {self._length} events"
            raise self.chain.damaged(self.chain.seq + 1, detail)
        self.chain.finish()


class Tally:
    """What the last line says of the runs before it, so that a file cut between two runs is noticed."""

    def __init__(self) -> None:
        self.runs = self.events = 0
        self._heads = hashlib.sha256()

    def add(self, length: int, last_hash: str) -> None:
        self.runs += 1
        self.events += length
        self._heads.update(last_hash.encode(errors="replace"))

    def end(self) -> dict[str, Any]:
        return {END: 1, "runs": self.runs, "events": self.events, "digest": self._heads.hexdigest()}

    def fault_in(self, value: Any) -> str | None:
        try:
            end = _EndLine.model_validate(value)
        except ValidationError as error:
            return f"not the last line of an export that this release reads: {describe(error)}"
        if (end.runs, end.events) != (self.runs, self.events):
            return (
                f"the export was written with {end.runs} runs and {end.events} events, "
                f"and has {self.runs} and {self.events}"
            )
        return None if value == self.end() else "the runs are not those that the export was written with"


CUT_SHORT = "the export is cut short: its last line, which counts the runs, is missing"
