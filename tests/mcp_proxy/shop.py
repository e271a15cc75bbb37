"""An MCP server whose ledger is a file, and does not deduplicate. An order's name says what goes wrong."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import anyio
from mcp import MCPError, types
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

READ = types.ToolAnnotations(read_only_hint=True)


def boundary(name):
    """Kills the process that the test has chosen, if this is the moment that it has chosen."""
    folder, victim, moment = json.loads(os.environ.get("SHOP_KILL", "[null, null, null]"))
    if name == moment:
        os.kill(int(Path(folder, f"{victim}.pid").read_text()), signal.SIGKILL)
        time.sleep(0.3)  # for the others to notice


def note_pid(role):
    if kill := os.environ.get("SHOP_KILL"):
        Path(json.loads(kill)[0], f"{role}.pid").write_text(str(os.getpid()))


class Sure(BaseModel):
    sure: bool


class Strict(BaseModel, extra="forbid"):
    order: str


class Shop:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.ledger = self.folder / "ledger"
        self.ledger.touch()
        self.cancelled = []

    @property
    def payments(self):
        return [json.loads(line) for line in self.ledger.read_text().splitlines()]

    @property
    def paid(self):
        return [(each["order"], each["cents"]) for each in self.payments]

    def let_go(self):
        (self.folder / "go").touch()

    async def _until_let_go(self):
        while not (self.folder / "go").exists():
            await anyio.sleep(0.01)

    def _pay(self, ctx, order, cents):
        operation_id = (ctx.request_context.meta or {}).get("firstcause/operation_id")
        with self.ledger.open("a") as ledger:
            print(json.dumps({"order": order, "cents": cents, "id": operation_id}), file=ledger)

    def server(self):
        server = MCPServer("shop", log_level="CRITICAL")

        @server.tool()
        async def refund(ctx: Context, order: str, cents: int = 5, note: str | None = None) -> str:
            boundary("received")
            if order == "declined":
                raise ToolError("the refund was declined")
            if order == "lost" and not (self.folder / "go").exists():
                raise MCPError(types.INTERNAL_ERROR, "the bank timed out")
            self._pay(ctx, order, cents)
            boundary("paid")
            if order == "paid-then-error":
                raise ToolError("the bank did not confirm")
            if order == "paid-then-lost":
                raise MCPError(types.INTERNAL_ERROR, "the bank timed out")
            if order == "slow":
                await self._until_let_go()
            return f"paid {cents} for {order}" + (" and so on" * 2_000_000 if order == "wordy" else "")

        @server.tool(annotations=types.ToolAnnotations(idempotent_hint=True))
        async def set_price(ctx: Context, order: str, cents: int) -> str:
            self._pay(ctx, order, cents)
            return "set"

        @server.tool()
        async def strictly(order: str) -> Strict:
            return Strict(order=order)

        @server.tool(annotations=READ)
        async def was_paid(operation_id: str) -> bool:
            return any(each["id"] == operation_id for each in self.payments)

        @server.tool(annotations=READ)
        async def look(ctx: Context, order: str) -> str:
            await ctx.report_progress(1, 2)
            if order == "slow":
                try:
                    await self._until_let_go()
                finally:
                    self.cancelled.append(order)
            return f"{order} is shipped"

        @server.tool()
        async def confirm_by_rounds(ctx: Context, order: str) -> str | types.InputRequiredResult:
            if not ctx.input_responses:
                form = types.ElicitRequestFormParams(
                    message="Sure?", requested_schema=Sure.model_json_schema()
                )
                asked = {"sure": types.ElicitRequest(params=form)}
                return types.InputRequiredResult(input_requests=asked, request_state="asked")
            self._pay(ctx, order, 1)
            return "confirmed"

        @server.tool()
        async def confirm_in_session(ctx: Context, order: str) -> str:
            await ctx.elicit("Sure?", Sure)
            asked = [types.SamplingMessage(role="user", content=types.TextContent(text="Why?"))]
            sampled = await ctx.session.create_message(asked, max_tokens=5, related_request_id=ctx.request_id)
            self._pay(ctx, order, 1)
            await ctx.session.send_tool_list_changed()
            return sampled.content.text

        @server.tool(annotations=READ)
        async def environment(fail: bool = False) -> str:
            told = " ".join(os.environ.get(name, "unset") for name in ("SHOP_API_KEY", "FIRSTCAUSE_TOKEN"))
            if fail:
                raise ToolError(f"cannot use {told}")
            return told

        @server.resource("shop://hours")
        def hours() -> str:
            return "9 to 5"

        return server


if __name__ == "__main__":
    note_pid("server")
    Shop(sys.argv[1]).server().run()
