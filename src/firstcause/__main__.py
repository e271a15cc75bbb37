"""The program `firstcause`: the command line, with the commands that integrations bring.

They are added here, so that `api` imports no integration.
"""

import sys
from collections.abc import Sequence

from firstcause.api import cli

_OF_INTEGRATIONS = {"Get runs in": {"mcp": "firstcause.integrations.mcp.command:mcp"}}


def main(arguments: Sequence[str] | None = None) -> int:
    return cli.main(arguments, _OF_INTEGRATIONS)


if __name__ == "__main__":
    sys.exit(main())
