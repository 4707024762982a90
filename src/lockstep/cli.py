"""The `lockstep` command. Each subcommand imports torch itself, so that `--help` is instant."""

import traceback
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from lockstep.errors import LockstepError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

# For a subcommand that ends in another program's command line, and so parses its own.
UNPARSED = {
    "allow_extra_args": True,
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
}


def _show_version(wanted: bool) -> None:
    if not wanted:
        return
    try:
        typer.echo(f"lockstep {metadata.version('lockstep-torch')}")
    except metadata.PackageNotFoundError:
        typer.echo("lockstep, from a source tree that is not installed")
    raise typer.Exit


@app.callback()
def lockstep(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Data-parallel training for PyTorch that shows that its replicas hold the same bits."""


@app.command(context_settings=UNPARSED, add_help_option=False)
def run(context: typer.Context) -> None:
    """Run a script on several ranks."""
    from lockstep.launch.agent import launch
    from lockstep.launch.options import parse

    try:
        status = launch(parse(context.args))
    except LockstepError as error:
        typer.echo(f"lockstep run: {error}", err=True)
        status = 2
    raise typer.Exit(status)


@app.command("exec", context_settings=UNPARSED, add_help_option=False)
def execute(context: typer.Context) -> None:
    """Run a command that starts its own processes, with --compat or --emulate-gpus."""
    from lockstep.launch.execute import execute

    try:
        execute(context.args)
    except LockstepError as error:
        typer.echo(f"lockstep exec: {error}", err=True)
        raise typer.Exit(2) from None


@app.command()
def check(
    n: Annotated[
        int | None,
        typer.Option(
            "-n",
            min=1,
            metavar="N",
            help="Ranks to start. By default the launcher's, or else one a GPU and at least 2.",
        ),
    ] = None,
    impl: Annotated[
        str,
        typer.Option(
            help="lockstep, torch, or MODULE:CLASS for a class with torch's DDP constructor."
        ),
    ] = "lockstep",
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the report there too, as JSON.")
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="SECONDS",
            help="A step that takes longer has hung. By default 15 on CPUs and 60 on GPUs.",
        ),
    ] = None,
) -> None:
    """Test gradient sync here. Exit 0: passed, 1: a check failed, 2: could not run."""
    try:
        from lockstep.check import command

        status = command.check(n, impl, json, timeout)
    except LockstepError as error:
        typer.echo(f"lockstep check: {error}", err=True)
        status = 2
    except Exception:  # Python's own status for it would be 1, which says that a check failed.
        typer.echo(f"{traceback.format_exc()}lockstep check: could not run.", err=True)
        status = 2
    raise typer.Exit(status)


def main() -> None:
    """Run the command line."""
    app(prog_name="lockstep")
