"""Checks an export, line by line and with no database."""

from base64 import b64decode, b64encode
from collections.abc import Collection, Iterable
from typing import IO, Any

from firstcause.eventstore.records import MAX_SEQ
from firstcause.projections.proof import lines
from firstcause.projections.proof.chain import Chain, Damaged, Findings
from firstcause.projections.proof.heads import Head
from firstcause.projections.proof.seals import SealCheck
from firstcause.projections.proof.views import Problem, Seal, Verification


class ExportCheck:
    def __init__(self, seal: Seal | None, hashes: IO[bytes], scratch: IO[bytes]) -> None:
        """An export may be a stream, so the file `hashes` keeps what a seal may ask for again."""
        self._hashes = hashes if seal and seal.rest else None
        self._findings = Findings()
        self._sealed = SealCheck(seal, scratch) if seal else None
        self._seen: set[str] = set()
        self._tally = lines.Tally()
        self._run: lines.RunLines | None = None
        self._run_is_bad = self._ended = False

    def read(self, value: Any, position: str) -> None:
        if lines.is_end_line(value):
            self._close_run()
            # After another problem the count is bound to be off, and would say nothing new.
            if (fault := self._tally.fault_in(value)) and not self._findings.problem_count:
                self.fault(position, fault)
            self._tally, self._ended = lines.Tally(), True
            return
        run_id, seq = lines.place_of(value)
        if run_id is None:
            self.fault(position, "not a line of an export")
            return
        self._ended = False
        if self._run is None or run_id != self._run.chain.run_id or seq == 1:
            self._close_run()
            chain = Chain(value.get("tenant"), run_id, exported_until=MAX_SEQ)
            self._run, self._run_is_bad = lines.RunLines(chain), False
        if self._run_is_bad:
            return
        try:
            record = self._run.read(value)
        except Damaged as damage:
            self._findings.add(
                damage.problem.model_copy(update={"detail": f"{damage.problem.detail} ({position})"})
            )
            self._run_is_bad = True
            return
        if self._sealed:
            self._sealed.see(record)
            if self._hashes is not None:
                self._hashes.write(b64encode(Head.at(record).packed()) + b"\n")
            # A good copy must not cover for a rewritten one.
            if seq == 1 and run_id in self._seen:
                detail = f"the file holds the run twice: check each export on its own ({position})"
                self._findings.add(Problem(kind="seal", run_id=run_id, seq=1, detail=detail))
            self._seen.add(run_id)

    def fault(self, position: str, cause: str) -> None:
        self._findings.add(Problem(kind="file", detail=f"{position}: {cause}"))

    def _close_run(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        try:
            run.finish()
        except Damaged as damage:
            if not self._run_is_bad:
                self._findings.add(damage.problem)
        self._findings.count(run.chain)
        self._tally.add(run.chain.seq, run.chain.hash.hex())

    def _find_nearest(self, heads: Collection[Head]) -> Iterable[Head]:
        assert self._hashes is not None
        sealed_seqs = {head.run_id: head.seq for head in heads}
        self._hashes.seek(0)
        seen = map(Head.unpacked, map(b64decode, self._hashes))
        return {head.run_id: head for head in seen if head.seq <= sealed_seqs.get(head.run_id, 0)}.values()

    def finish(self) -> Verification:
        self._close_run()
        if not self._ended:
            self.fault("end of file", lines.CUT_SHORT)
        for problem in self._sealed.problems(self._find_nearest) if self._sealed else ():
            self._findings.add(problem)
        return self._findings.report(done=True)
