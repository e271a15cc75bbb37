"""An MCP server over stdio. Its ledger is the file that its argument names, and does not deduplicate."""

import sys

import anyio
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop", log_level="CRITICAL")


@server.tool()
async def refund(order: str, cents: int = 5) -> str:
    """The order's name says what goes wrong."""
    if order == "declined":
        raise ToolError("the refund was declined")
    with open(sys.argv[1], "a") as ledger:
        print(order, cents, file=ledger)
    if order == "paid-then-error":
        raise ToolError("the bank did not confirm")
    if order == "paid-then-silent":
        await anyio.sleep_forever()
    return "paid"


if __name__ == "__main__":
    server.run()
