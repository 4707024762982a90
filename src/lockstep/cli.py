"""The `lockstep` command. Each subcommand imports torch itself, so that `--help` is instant."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from lockstep._version import __version__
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
    if wanted:
        typer.echo(f"lockstep {__version__}")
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

    with _one_line_errors("run", status=2):
        raise typer.Exit(launch(parse(context.args)))


@app.command("exec", context_settings=UNPARSED, add_help_option=False)
def execute(context: typer.Context) -> None:
    """Run a command that starts its own processes, with the switches of `run`."""
    from lockstep.launch.execute import execute

    with _one_line_errors("exec", status=2):
        execute(context.args)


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


@app.command()
def inspect(path: Annotated[Path, typer.Argument(help="A checkpoint's directory.")]) -> None:
    """List a checkpoint, and verify all its checksums."""
    from lockstep.checkpoint import tools

    with _one_line_errors("inspect"):
        for line in tools.inspect(path):
            typer.echo(line)


@app.command()
def export(
    path: Annotated[Path, typer.Argument(help="A checkpoint's directory.")],
    file: Annotated[Path, typer.Argument(help="The .safetensors file to write.")],
    entry: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which module, if there are several.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="D", help="A torch dtype, such as bfloat16. By default the weights' own."
        ),
    ] = None,
) -> None:
    """Write a module's weights as safetensors, from their fp32 masters where there are any."""
    from lockstep.checkpoint import tools

    with _one_line_errors("export"):
        typer.echo(tools.export(path, file, entry, dtype))


@app.command()
def diff(
    a: Annotated[Path, typer.Argument(help="The folder of a record.")],
    b: Annotated[Path, typer.Argument(help="That of another.")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find where two records first differ. Exit 0: nowhere, 1: found, 2: cannot compare."""
    from lockstep.record import diff, diff_text

    with _one_line_errors("diff", status=2):
        comparison = diff.compare(a, b)
    typer.echo(diff_text.as_json(comparison) if json else diff_text.as_text(comparison))
    raise typer.Exit(comparison.difference is not None)


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a record.")],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with plots there too.")
    ] = None,
) -> None:
    """Sum up a record: times, slow ranks, gradient norms, skipped steps and restarts."""
    from lockstep.record import report

    with _one_line_errors("report", status=2):
        found = report.read(folder)
        typer.echo(report.as_text(found))
        if html is not None:
            from lockstep.record import page

            page.write(html, folder, found)


@contextlib.contextmanager
def _one_line_errors(command: str, status: int = 1) -> Iterator[None]:
    try:
        yield
    except LockstepError as error:
        typer.echo(f"lockstep {command}: {error}", err=True)
        raise typer.Exit(status) from None


def main() -> None:
    """Run the command line."""
    app(prog_name="lockstep")
