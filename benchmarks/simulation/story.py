"""Tells a scenario's ledger for a person to read."""

import json


def story_of(scenario, entries, faults):
    """It ends with the last fault, if there is one."""
    lines, told = [f"tool {_tool(tool)}" for tool in scenario.tools.values()], {}
    traits = {
        "messages have ids": scenario.has_message_ids,
        "the way's other style": scenario.other_style,
        f"a deadline after {scenario.deadline_s} s": scenario.deadline_s,
    }
    lines += [trait for trait, holds in traits.items() if holds]
    end = max((fault.entry + 1 for fault in faults), default=None)
    for number, entry in enumerate(entries[:end]):
        if entry.kind == "shown":
            news = {label: text for label, text in entry.told.items() if told.get(label, "") != text}
            lines += [f"    the model is told of {label}: {text}" for label, text in news.items()]
            told |= news
        else:
            lines += _lines_of(entry)
        lines += [f"!!! {fault.kind}: {fault.why}" for fault in faults if fault.entry == number]
    return "\n".join(lines)


def _tool(tool):
    traits = {
        tool.effect or "undeclared": True,
        "with a receipt": tool.has_receipt,
        f"which shows after {tool.settle_s} s": tool.has_receipt and tool.settle_s,
        "keyed by order and cents": tool.is_keyed,
        f"needs approval, by the {tool.approval}": tool.approval,
        "its failure fails the run": tool.fails_run,
    }
    return f"{tool.name}: {'; '.join(trait for trait, holds in traits.items() if holds)}"


def _lines_of(entry):
    match entry.kind:
        case "delivery":
            carried = (
                f"message {entry.turn}, {entry.text!r}" if entry.text else entry.verdicts or "no message"
            )
            yield f"a worker gets {carried}"
        case "ending":
            yield f"    -> {entry.how}: {entry.detail}" if entry.detail else f"    -> {entry.how}"
        case "rival":
            yield f"    a second worker gets the same message -> {entry.how}: {entry.detail}"
        case "reply":
            yield f"    the model says {entry.text!r} ({entry.finish_reason})"
            for call in entry.calls:
                arguments = json.dumps(call["arguments"])
                yield f"        {call['label']}, id {call['id']}: {call['tool']} {arguments}"
        case "request":
            acted = "MAKES" if entry.made else "does not make"
            answer = entry.failure or entry.confirmation
            yield f"    the service {acted} {entry.label} (..{entry.operation_id[-4:]}), and answers {answer}"
        case "deadline":
            yield "the deadline passes"
        case "decision" | "receipt":
            place = ", ".join(f"{name} {value}" for name, value in entry.place.items()) or "no step"
            yield _by_a_person(entry, f"{entry.word} for {entry.label} ({place})")
        case "cancel":
            yield _by_a_person(entry, "cancel")
        case "fork":
            yield _by_a_person(entry, f"a fork of {entry.source} before step {entry.step}")
        case "reopen":
            yield _by_a_person(entry, entry.by)


def _by_a_person(entry, what):
    refusal = f" -> {entry.refusal}" if entry.refusal else ""
    return f"a person {'resends' if entry.is_late else 'sends'} {what}{refusal}"
