"""Time and peak memory of `train` and `predict` on large collections, for docs/limits.md."""

import json
import platform
import random
import shutil
import tempfile
from itertools import cycle, islice
from pathlib import Path

import veduta
from PIL import Image
from veduta.runtime.parallel import resolve_thread_count

from benches.common.datasets import locate_data
from benches.common.doc_tables import build_parser, format_table, write_block
from benches.common.timing import CommandResult, measure_command

CLASS_COUNT = 67
TRAINING_PHOTO_COUNT = 15_000
PREDICTION_PHOTO_COUNTS = 10_000, 100_000


def link_photos(originals: list[Path], output_directory: Path, photo_count: int) -> None:
    for index, original in enumerate(islice(cycle(originals), photo_count)):
        link = output_directory / f"site{index // 1000:03}" / f"{index:06}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(original)


def write_cropped_classes(output_directory: Path, photo_count: int) -> None:
    """Each class is random crops, resized to full size, of a distinct subset of a scene15 class."""
    rng, dataset_directory = random.Random(0), locate_data("scene15")
    scenes = sorted(path.name for path in (dataset_directory / "train").iterdir())
    for label in range(CLASS_COUNT):
        scene = scenes[label % len(scenes)]
        paths = veduta.find_photos(dataset_directory / split / scene for split in ("train", "test"))
        subset = paths[label // len(scenes) :: CLASS_COUNT // len(scenes) + 1]
        class_directory = output_directory / f"{scene}{label:02}"
        class_directory.mkdir(parents=True)
        for index, path in zip(range(label, photo_count, CLASS_COUNT), cycle(subset)):
            with Image.open(path) as photo:
                width, height = photo.size
                scale = rng.uniform(0.6, 0.9)
                x, y = rng.uniform(0, 1 - scale), rng.uniform(0, 1 - scale)
                box = x * width, y * height, (x + scale) * width, (y + scale) * height
                photo.resize(photo.size, box=box).save(class_directory / f"{index}.jpg", quality=85)


def format_row(job_name: str, photo_count: int, result: CommandResult) -> list[str]:
    return [
        job_name,
        f"{photo_count:,}",
        f"{result.seconds:.1f}",
        f"{photo_count / result.seconds:,.0f}",
        f"{result.peak_megabytes:,.0f}",
    ]


def measure_commands(work_directory: Path, preset: str, size_fraction: float) -> str:
    model_path, crop_directory = work_directory / "scene15.veduta", work_directory / "crops"
    options = "--preset", preset, "--json"
    small_run = measure_command("train", locate_data("scene15/train"), "-o", model_path, *options)
    write_cropped_classes(crop_directory, round(TRAINING_PHOTO_COUNT * size_fraction))
    large_run = measure_command("train", crop_directory, "-o", f"{crop_directory}.veduta", *options)
    rows = [
        format_row("Train on scene15", json.loads(small_run.stdout)["photos"], small_run),
        format_row(
            f"Train {CLASS_COUNT} classes", json.loads(large_run.stdout)["photos"], large_run
        ),
    ]
    # Hard links cannot cross file systems, so the originals are copied first.
    copy_directory = shutil.copytree(locate_data("scene15/test"), work_directory / "originals")
    originals = veduta.find_photos(copy_directory)
    random.Random(0).shuffle(originals)
    for full_count in PREDICTION_PHOTO_COUNTS:
        photo_count = round(full_count * size_fraction)
        directory = work_directory / str(photo_count)
        link_photos(originals, directory, photo_count)
        options = "--model", model_path, "-o", f"{directory}.csv"
        result = measure_command("predict", directory, *options)
        rows.append(format_row("Predict", photo_count, result))
    return (
        f"{format_table(['Job', 'Photos', 'Seconds', 'Photos per second', 'Peak MB'], rows)}\n\n"
        f"Preset `{preset}`, on {resolve_thread_count(None)} {platform.machine()} threads. "
        f"The {CLASS_COUNT} classes are crops of scene15, and take "
        f"{large_run.seconds / small_run.seconds:.1f} times as long as it does. "
        "The predicted files are hard links to scene15's test photos, "
        "so they are read from the system's cache."
    )


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument(
        "--fraction", type=float, default=1, help="scale the photo counts, and leave docs unchanged"
    )
    parser.add_argument("--preset", default="default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        text = measure_commands(Path(work_directory), arguments.preset, arguments.fraction)
    print(text)
    if arguments.fraction == 1:
        write_block("limits.md", "scale", text)


if __name__ == "__main__":
    main()
