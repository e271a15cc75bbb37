"""Finds the command, runs it, and turns whatever goes wrong into one line and an exit status."""

import atexit
import functools
import gc
import importlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Annotated, Any, get_args

import typer

from firstcause.api.cli.context import Cli
from firstcause.api.cli.registry import COMMANDS, GROUPS
from firstcause.api.cli.streams import output_to
from firstcause.eventstore.errors import Refused, Unavailable
from firstcause.projections.secrets.redaction import redact_text

_SHARED = list(inspect.signature(Cli).parameters.values())
_SHARED_VALUES = ("--db", "--tenant", "--policy")
_HELP = """Record AI agent runs, resume them safely, and find the first cause of their errors.

New here? Try: firstcause demo"""
_EPILOG = "Every command takes --db, --json, --tenant and --policy. See: firstcause COMMAND --help"


Commands = Mapping[str, Mapping[str, str]]


def main(arguments: Sequence[str] | None = None, more: Commands | None = None) -> int:
    """Returns 0, 1 for a refusal, a failed check or a store that is out of reach, or 2 for wrong usage.

    `more` is laid out as `COMMANDS` is, with each module's full name.
    """
    if arguments is None:
        # Most objects are modules' and live to the end. Looking them over slows a short command.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    try:
        status = _run(list(sys.argv[1:] if arguments is None else arguments), more or {})
        sys.stdout.flush()
        return status
    except (BrokenPipeError, SystemExit) as stop:
        # Typer turns a closed pipe into an exit.
        if not isinstance(stop, BrokenPipeError) and not isinstance(stop.__context__, BrokenPipeError):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Refused as refusal:
        return _fail(f"{refusal.detail} ({refusal.code})")
    except Unavailable as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "firstcause")
        problem = error.format_message().replace("Value error, ", "").rstrip(".")
        return _fail(f"{problem} (see: {command} --help)", 2)
    except Exception as error:
        if os.environ.get("FIRSTCAUSE_DEBUG"):
            raise
        # Its text may quote a run's content or a statement's parameters.
        return _fail(f"unexpected {type(error).__name__}: set FIRSTCAUSE_DEBUG=1 for the traceback")


def _fail(message: str, status: int = 1) -> int:
    output_to(sys.stderr).line("firstcause: ", " ".join(redact_text(message).split()))
    return status


def _run(arguments: list[str], more: Commands) -> int:
    arguments = _command_first(arguments or ["--help"])
    status = _app_for(arguments[0], more)(arguments, prog_name="firstcause", standalone_mode=False)
    return status if isinstance(status, int) else 0


def _command_first(arguments: list[str]) -> list[str]:
    """Moves shared options from before the command's name to after it, where Typer reads them."""
    name: list[str] = []
    shared: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        if argument.partition("=")[0] in (*_SHARED_VALUES, "--json"):
            shared += [argument, *itertools.islice(rest, argument in _SHARED_VALUES)]
            continue
        name.append(argument)
        if argument.startswith("-"):
            return [*name, *rest]
        if name[0] not in GROUPS or len(name) == 2:
            return [*name, *shared, *rest]
    if not name:
        raise typer.TyperException("Missing command")
    return name


def _app_for(word: str, more: Commands) -> typer.Typer:
    """An application with just the command that is asked for; with all of them for help or a misspelling."""
    known = [
        (heading, name, package + target)
        for package, listed in (("firstcause.api.cli.", COMMANDS), ("", more))
        for heading, commands in listed.items()
        for name, target in commands.items()
    ]
    wanted = [entry for entry in known if entry[1].split()[0] == word]
    app = typer.Typer(
        help=_HELP,
        epilog=_EPILOG,
        add_completion=False,
        pretty_exceptions_enable=False,
        # The list of commands needs Rich for its headings. One command's help reads better plain.
        rich_markup_mode=None if wanted else "markdown",
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(_print_version)
    groups: dict[str, typer.Typer] = {}
    for heading, name, target in wanted or known:
        module, _, function = target.partition(":")
        command = _with_shared_options(getattr(importlib.import_module(module), function))
        first, _, second = name.partition(" ")
        if not second:
            app.command(name, rich_help_panel=heading)(command)
            continue
        if first not in groups:
            groups[first] = typer.Typer(help=GROUPS[first])
            app.add_typer(groups[first], name=first, rich_help_panel=heading)
        groups[first].command(second)(command)
    return app


def _print_version(
    asked: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if asked:
        from importlib.metadata import version

        output_to(sys.stdout).line(f"firstcause {version('firstcause')}")
        raise typer.Exit


def _with_shared_options(function: Callable[..., None]) -> Callable[..., None]:
    """The command with the options of `Cli` in place of its first parameter."""

    @functools.wraps(function)
    def command(**given: Any) -> None:
        with closing(Cli(**{option.name: given.pop(option.name) for option in _SHARED})) as cli:
            function(cli, **given)

    _, *declared = inspect.signature(function).parameters.values()
    own = [option for parameter in declared for option in _spelt_out(parameter)]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*own, *_SHARED)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _spelt_out(parameter: inspect.Parameter) -> list[inspect.Parameter]:
    """Typer cannot read `**filters: Unpack[Filters]`, so each key becomes an option of its own."""
    if parameter.kind is not parameter.VAR_KEYWORD:
        return [parameter]
    [filters] = get_args(parameter.annotation)
    return [
        inspect.Parameter(name, parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in filters.__annotations__.items()
    ]
