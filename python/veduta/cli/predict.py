"""`veduta predict`, and the options and summary that `veduta sort` has in common with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from veduta.cli import options, output_paths
from veduta.cli.console import format_count, print_resumed_count, print_status
from veduta.pipelines.prediction import PredictionJob, PredictionSummary, run_prediction


def add_prediction_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add `--jobs`, `--scheduler` and the parameters of `build_job`."""
    for add_option in reversed([
        options.photos,
        click.option(
            "-o", "--output", type=output_paths.CSV, metavar="OUT.csv",
            help="The CSV to write.  [default: standard output]",
        ),
        click.option(
            "--resume", is_flag=True, help="Keep earlier rows and corrections; do the rest."
        ),
        click.option(
            "--copy-to", type=output_paths.DIRECTORY, metavar="DIR",
            help="Also copy photos into one directory per label.",
        ),
        click.option(
            "--link-to", type=output_paths.DIRECTORY, metavar="DIR",
            help="The same with links, which take no space.",
        ),
        options.root, options.jobs, options.scheduler, options.overwrite,
    ]):  # fmt: skip
        command = add_option(command)
    return command


def build_job(
    photos: tuple[Path, ...],
    output: Path | None,
    resume: bool,
    copy_to: Path | None,
    link_to: Path | None,
    root: Path | None,
    overwrite: bool,
) -> PredictionJob:
    csv_path = None if output == Path("-") else output
    if resume and (csv_path is None or overwrite):
        raise click.UsageError("--resume needs -o, and excludes --overwrite.")
    if copy_to and link_to:
        raise click.UsageError("Give --copy-to or --link-to, not both.")
    return PredictionJob(
        photos,
        csv_path,
        root_directory=root,
        sorted_directory=copy_to or link_to,
        link=link_to is not None,
        resume=resume,
        overwrite=overwrite,
        on_resume=print_resumed_count,
    )


def format_summary(job: PredictionJob, summary: PredictionSummary) -> str:
    text = (
        f"{format_count(len(job.photos), 'photo')}: {summary.labelled_count:,} labelled "
        f"({summary.uncertain_count:,} unsure), {summary.error_count:,} with an error."
    )
    if summary.network_count is not None:
        text += f" The network answered {summary.network_count:,}."
    return f"{text} Wrote {job.csv_path}" if job.csv_path else text


@click.command("predict")
@options.model
@options.hand_over
@add_prediction_options
def command(
    model_path: Path | None,
    hand_over: bool,
    jobs: int | None,
    scheduler: str | None,
    **job_options: Any,
) -> None:
    """Label photos, one CSV row each: path,label,confidence,unsure,runner_up,error and more.

    PHOTOS is any mix of files and directories, which are searched recursively.
    """
    job = build_job(**job_options)
    model = options.load_scene_model(model_path, hand_over)
    job.validate_outputs([model_path])
    summary = run_prediction(job, model, options.create_context(jobs, scheduler))
    print_status(format_summary(job, summary))
