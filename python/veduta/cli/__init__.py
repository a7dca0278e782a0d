"""The `veduta` command. A command's module is imported only when that command is run."""

import glob
import os
import sys
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import click

from veduta import _native

# Each name is a module here (with _ for -) that defines `command`.
_SUMMARIES_BY_SECTION = {
    "Start": {
        "demo": "Classify and explain a real photo, offline.",
        "train": "Learn from labelled photos, or regions from masks.",
        "sort": "Label photos from class names alone (zero-shot).",
        "review": "Label a few photos on a local page, and have the rest predicted.",
    },
    "Use a model": {
        "predict": "Label photos, one CSV row each.",
        "explain": "Show the evidence for each photo's label.",
    },
    "Check photos and models": {
        "check": "Count classes, and find unreadable photos, duplicates and shortcuts.",
        "evaluate": "Measure a model's accuracy on labelled photos.",
        "inspect": "Show what a model has learnt.",
    },
    "Measure and search": {
        "map": "Map sky, greenery, water and buildings, or the classes of a mosaic.",
        "concepts": "Discover background concepts, with no labels.",
        "index": "Index photos for search.",
        "similar": "Find photos like a given one, or rich in water, sky and the like.",
    },
    "Contours": {
        "contours": "Draw the contours of photos.",
        "train-contours": "Train a contour forest on photos and their boundaries.",
        "score-contours": "Score contour maps by the BSDS boundary benchmark.",
    },
}
COMMANDS = [name for summaries in _SUMMARIES_BY_SECTION.values() for name in summaries]


def expand_wildcards(argument: str) -> list[str]:
    """Expand ~, * and ? in `argument`, as Windows shells do not.

    Windows file names cannot contain * or ?. click's own expansion also treats brackets as a
    pattern, and so would read 1.jpg instead of [1].jpg.
    """
    if os.path.lexists(argument):
        return [argument]
    argument = os.path.expanduser(argument)  # noqa: PTH111
    if "*" not in argument and "?" not in argument:
        return [argument]
    pattern = argument.replace("[", "[[]")
    return sorted(glob.glob(pattern, recursive=True)) or [argument]  # noqa: PTH207


def _reject_repeated_options(context: click.Context, arguments: list[str]) -> None:
    """Refuse a repeated single-value option, since click would use only its last value.

    `--jobs` is exempt, because it changes no result.
    """
    _, _, parameters = context.command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(parameters).items():
        is_repeatable = option.multiple or getattr(option, "is_flag", False)
        if count > 1 and not is_repeatable and option.name != "jobs":
            message = f"{option.opts[-1]} takes one value, and is given {count} times."
            raise click.UsageError(message, context)


class _LazyGroup(click.Group):
    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        if args is None and os.name == "nt":
            args = [name for argument in sys.argv[1:] for name in expand_wildcards(argument)]
        return super().main(args, *rest, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # veduta's workers use every permitted thread. BLAS reads its limit when it is loaded.
        for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
            os.environ[variable] = "1"
        return import_module(f"veduta.cli.{cmd_name.replace('-', '_')}").command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            context = click.Context(command, ctx, name, resilient_parsing=True)
            _reject_repeated_options(context, arguments)
        return name, command, arguments

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for section, summaries in _SUMMARIES_BY_SECTION.items():
            with formatter.section(section):
                formatter.write_dl([(name.ljust(width), text) for name, text in summaries.items()])

    def invoke(self, ctx: click.Context) -> Any:
        from veduta.cli.console import print_status, report_to_console
        from veduta.pipelines.outputs import hold_output_locks

        def print_waiting(output: object) -> None:
            print_status(f"Waiting for another run that is writing {output}")

        with report_to_console(), hold_output_locks(print_waiting):
            return super().invoke(ctx)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(_native.__version__)
def main() -> None:
    """Scene recognition that shows its evidence, on a CPU."""
