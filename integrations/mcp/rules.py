"""What the policy says of a server's tools, and where it does not fit them."""

from collections.abc import Iterator, Mapping

from firstcause import Policy, Refused
from firstcause.adapter import ProxyPolicy, ProxyTool
from firstcause.integrations.mcp.calls import GuardedTool
from firstcause.integrations.mcp.json_values import Json, object_in


class Rules:
    """What the policy says to the proxy of one name."""

    def __init__(self, policy: Policy, name: str) -> None:
        if policy.mcp and name not in policy.mcp:
            named = ", ".join(f"[mcp.{each}]" for each in policy.mcp)
            advice = f"add an empty [mcp.{name}] if the defaults are meant"
            raise Refused("invalid_policy", f"the policy has {named}, and nothing for {name}: {advice}")
        self.name, self._policy = name, policy
        self.settings = policy.mcp.get(name) or ProxyPolicy()

    def tool(self, name: str, listed: Json) -> GuardedTool:
        rules = self.settings.tools.get(name) or ProxyTool()
        effect = rules.effect or self._policy.effect_of(name) or _hinted_effect(listed)
        if effect == "read" and rules.describes_a_write:
            effect = "write"
        by_default = self.settings.writes_need_approval and effect != "read" and not rules.needs_approval_if
        asks = by_default if rules.needs_approval is None else rules.needs_approval
        general = self._policy.undoing_of(name)
        undone_by = general.get("undone_by") if rules.undone_by is None else rules.undone_by
        return GuardedTool(
            name, listed, rules, effect, asks, rules.writes or general.get("writes"), undone_by
        )

    def writes_in(self, listing: Mapping[str, Json]) -> list[str]:
        return [name for name, listed in listing.items() if self.tool(name, listed).writes]

    def mistakes(self, listing: Mapping[str, Json]) -> Iterator[str]:
        """The names in the policy that the server does not know. Each would leave a guard off."""
        for name, rules in self.settings.tools.items():
            where = f"mcp.{self.name}.tools.{name}"
            if name not in listing:
                if not rules.may_be_unlisted:
                    yield f"{where}: the server lists no such tool"
                continue
            used = [*(rules.key or ()), *(each.argument for each in rules.needs_approval_if)]
            if receipt := rules.receipt:
                copied = (each for each in receipt.arguments.values() if str(each).startswith("$"))
                used += [each[1:] for each in copied if each != "$operation_id"]
                if receipt.tool not in listing:
                    yield f"{where}.receipt: the server lists no tool {receipt.tool}"
                elif self.tool(receipt.tool, listing[receipt.tool]).writes:
                    yield f"{where}.receipt: {receipt.tool} is not a read"
                else:
                    yield from _unknown(f"{where}.receipt", listing[receipt.tool], list(receipt.arguments))
            for other in rules.undone_by or ():
                if other not in listing and not self.tool(other, {}).rules.may_be_unlisted:
                    yield f"{where}.undone_by: the server lists no tool {other}"
            if nested := [each for each in rules.key or () if "." in each and not _has(listing[name], each)]:
                yield f"{where}.key: {nested[0]} is a path, and a key names whole arguments"
            yield from _unknown(where, listing[name], used)


def _hinted_effect(listed: Json) -> str:
    """Only the policy can let a write be forwarded twice, so `idempotentHint` does not count."""
    return "read" if object_in(listed, "annotations").get("readOnlyHint") is True else "write"


def _has(listed: Json, argument: str) -> bool:
    return argument in object_in(object_in(listed, "inputSchema"), "properties")


def _unknown(where: str, listed: Json, arguments: list[str]) -> Iterator[str]:
    if "properties" in object_in(listed, "inputSchema"):
        for each in arguments:
            if not (_has(listed, each) or _has(listed, each.partition(".")[0])):
                yield f"{where}: {listed['name']} has no argument {each}"
