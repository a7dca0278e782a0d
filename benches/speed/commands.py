"""The commands and the Rust example from a cold start, against the scripts in peer_commands.py.

`sort` and `review` are timed in benches/accuracy, and the slow training commands in fits.py.
"""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benches import ROOT_DIRECTORY
from benches.common.baselines import MOBILENET_V3, MOBILENET_V4, ensure_graph
from benches.common.datasets import load_split, locate_data, require_directory
from benches.common.timing import VEDUTA_COMMAND, Comparison
from benches.speed import peer_commands

THREAD_COUNT = 2
BASELINE_NAME = f"A script around {MOBILENET_V4}"

# Calling one runs it, and returns its standard output.
type Command = Callable[[], str]

build_comparison = partial(Comparison, thread_count=THREAD_COUNT)


def build_command(*arguments: object) -> Command:
    argv = list(map(str, arguments))
    return partial(subprocess.check_output, argv, stderr=subprocess.DEVNULL, encoding="utf-8")


def build_veduta_command(*arguments: object) -> Command:
    overwrite = ["--overwrite"] if {"-o", "--report"} & set(arguments) else []
    return build_command(*VEDUTA_COMMAND, *arguments, f"--jobs={THREAD_COUNT}", *overwrite)


def build_baseline_command(name: str, *arguments: object) -> Command:
    return build_command(sys.executable, peer_commands.__file__, name, THREAD_COUNT, *arguments)


def parse_photo_rows(stdout: str) -> list[list[str]]:
    return [row for row in csv.reader(io.StringIO(stdout)) if row[0].endswith(".jpg")]


def describe_accuracies(*commands: Command) -> str:
    """Run each of `commands`, and score its labels against the photos' directory names."""
    accuracies = (
        np.mean([Path(path).parent.name == label for path, label, *_ in parse_photo_rows(stdout)])
        for stdout in (command() for command in commands)
    )
    return "accuracy " + " against ".join(f"{accuracy:.1%}" for accuracy in accuracies)


def measure_precision(command: Command, match_column: int) -> float:
    """Run a search `command`, and return the fraction of matches in their query's class."""
    rows = parse_photo_rows(command())
    is_relevant = [Path(row[0]).parent.name == Path(row[match_column]).parent.name for row in rows]
    return float(np.mean(is_relevant))


def copy_sample(dataset_name: str, split_name: str, photo_count: int, directory: Path) -> Path:
    """Copy evenly spaced photos into class directories under `directory`, and return it."""
    paths = load_split(dataset_name, split_name).photos
    for path in paths[:: len(paths) // photo_count][:photo_count]:
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory / path.parent.name)
    return directory


def compile_rust_example() -> str:
    """Return the path of the `classify` example's executable."""
    command = "cargo build --release -p veduta --example classify --message-format=json"
    stdout = subprocess.check_output(command.split(), cwd=ROOT_DIRECTORY)
    messages = map(json.loads, stdout.splitlines())
    (executable,) = filter(None, (message.get("executable") for message in messages))
    return executable


def compare_classification(work_directory: Path) -> Iterator[Comparison]:
    train_directory = require_directory("rsscn7", "train")
    test_directory = require_directory("rsscn7", "spare")
    test_photos, graph = load_split("rsscn7", "spare").photos, ensure_graph(MOBILENET_V4)
    model, head, report = (work_directory / name for name in ("model", "head.npz", "page.html"))
    predict = build_veduta_command("predict", test_directory, "-m", model)
    baseline_predict = build_baseline_command("predict", graph, head, test_directory)
    baseline_predict_single = build_baseline_command("predict", graph, head, test_photos[0])

    sample_directory = copy_sample("rsscn7", "train", 70, work_directory / "sample")
    for photo_count, directory in (70, sample_directory), (700, train_directory):
        train = build_veduta_command("train", directory, "-o", model)
        baseline_train = build_baseline_command("train", graph, directory, head)
        train()
        baseline_train()
        quality = describe_accuracies(predict, baseline_predict)
        yield build_comparison(
            f"`train`, {photo_count} photos of 400×400",
            train,
            f"{BASELINE_NAME} and logistic regression",
            baseline_train,
            quality=quality,
            is_headline=directory == train_directory,
        )
    yield build_comparison(
        "`predict`, 700 such photos",
        predict,
        BASELINE_NAME,
        baseline_predict,
        quality=quality,
        is_headline=True,
    )
    yield build_comparison(
        "`predict`, one",
        build_veduta_command("predict", test_photos[0], "-m", model),
        BASELINE_NAME,
        baseline_predict_single,
        is_headline=True,
    )
    yield build_comparison(
        "`evaluate`, 700",
        build_veduta_command("evaluate", test_directory, "-m", model),
        BASELINE_NAME,
        baseline_predict,
        quality=quality,
    )
    yield build_comparison(
        "`evaluate --report`, 700",
        build_veduta_command("evaluate", test_directory, "-m", model, "--report", report),
    )
    yield build_comparison(
        "`explain`, one", build_veduta_command("explain", test_photos[0], "-m", model, "-o", report)
    )
    yield build_comparison(
        "`explain`, 200",
        build_veduta_command("explain", test_directory, "-m", model, "-o", report),
        is_headline=True,
    )
    yield build_comparison(
        "`inspect`, with crops",
        build_veduta_command("inspect", model, "-o", report, "--training-photos", train_directory),
    )
    yield build_comparison("`demo`", build_veduta_command("demo", "-o", work_directory / "demo"))

    executable = compile_rust_example()
    classify = build_command(executable, model, *test_photos)
    yield build_comparison(
        "Rust's `classify`, 700 such photos",
        classify,
        BASELINE_NAME,
        baseline_predict,
        quality=describe_accuracies(classify, baseline_predict),
        is_headline=True,
    )
    yield build_comparison(
        "Rust's `classify`, one",
        build_command(executable, model, test_photos[0]),
        BASELINE_NAME,
        baseline_predict_single,
    )


def compare_search(work_directory: Path) -> Iterator[Comparison]:
    graph = ensure_graph(MOBILENET_V4)
    index_path, baseline_index_path = work_directory / "index", work_directory / "index.npz"
    query_directory = copy_sample("eurosat", "train", 200, work_directory / "queries")
    search = build_veduta_command("similar", query_directory, "--index", index_path)
    baseline_search = build_baseline_command("similar", graph, baseline_index_path, query_directory)
    for photo_count in 300, 5000:
        directory = copy_sample("eurosat", "spare", photo_count, work_directory / str(photo_count))
        index = build_veduta_command("index", directory, "-o", index_path)
        baseline_index = build_baseline_command("index", graph, directory, baseline_index_path)
        index()
        baseline_index()
        quality = (
            f"precision at 10: {measure_precision(search, match_column=2):.1%} "
            f"against {measure_precision(baseline_search, match_column=1):.1%}"
        )
        yield build_comparison(
            f"`index`, {photo_count:,} photos of 64×64",
            index,
            BASELINE_NAME,
            baseline_index,
            quality=quality,
            is_headline=True,
        )
    query = next(query_directory.rglob("*.jpg"))
    yield build_comparison(
        f"`similar`, one among those {photo_count:,}",
        build_veduta_command("similar", query, "--index", index_path),
        BASELINE_NAME,
        build_baseline_command("similar", graph, baseline_index_path, query),
        quality=quality,
        is_headline=True,
    )


def compare_analysis(work_directory: Path) -> Iterator[Comparison]:
    for photo_count, is_headline in (12, False), (900, True):
        directory = work_directory / f"houses {photo_count}"
        copy_sample("houses", "spare", photo_count, directory)
        description = f"{photo_count} photos of about 770×510"
        yield build_comparison(
            f"`check`, {description}",
            build_veduta_command("check", directory),
            "MD5 and a difference hash, with Pillow",
            build_baseline_command("check", directory),
            is_headline=is_headline,
        )
        # The smallest classification network is a lower bound on any segmentation network's time.
        graph = ensure_graph(MOBILENET_V3)
        fraction_directory = work_directory / f"fractions {photo_count}"
        yield build_comparison(
            f"`map --shares-only`, {description}",
            build_veduta_command("map", directory, "-o", fraction_directory, "--shares-only"),
            f"{MOBILENET_V3}, which maps nothing",
            build_baseline_command("index", graph, directory, work_directory / "v3"),
            quality="[Maps](maps.md#measured)",
            is_headline=is_headline,
        )
        yield build_comparison(
            f"`map`, {description}",
            build_veduta_command("map", directory, "-o", work_directory / f"maps {photo_count}"),
        )
        yield build_comparison(
            f"`concepts`, {description}",
            build_veduta_command("concepts", directory, "-o", work_directory / "page.html"),
            is_headline=is_headline,
        )


def compare_contours(work_directory: Path) -> Iterator[Comparison]:
    photo_directory, map_directory = locate_data("bsds500/images/val"), work_directory / "contours"
    yield build_comparison(
        "`contours`, 100 photos of 481×321",
        build_veduta_command("contours", photo_directory, "--thin", "-o", map_directory),
        "A script around OpenCV's Canny",
        build_baseline_command("contours", photo_directory, work_directory),
        quality="[ODS](contours.md#accuracy)",
    )
    truth_directory = locate_data("bsds500/groundTruth/val")
    yield build_comparison(
        "`score-contours`, 100 maps of 481×321, 99 thresholds",
        build_veduta_command("score-contours", map_directory, truth_directory),
        is_headline=True,
    )


def generate_comparisons() -> Iterator[Comparison]:
    os.environ["RAYON_NUM_THREADS"] = str(THREAD_COUNT)  # for the Rust example
    yield Comparison("`--help`", build_command(*VEDUTA_COMMAND, "--help"))
    with tempfile.TemporaryDirectory() as work_directory:
        for compare in compare_classification, compare_search, compare_analysis, compare_contours:
            yield from compare(Path(work_directory))
