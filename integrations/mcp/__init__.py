"""`firstcause mcp`: a proxy that records and guards the tool calls between an MCP client and its server."""
