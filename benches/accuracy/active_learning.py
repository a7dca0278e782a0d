"""Active learning with a simulated labeller, and the review server on large collections.

Each section writes the block of its name in docs/review.md.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import veduta

from benches.common.datasets import load_split, map_paths_to_labels
from benches.common.doc_tables import format_table, run_sections, write_block
from benches.common.feature_cache import cache_network_outputs
from benches.common.timing import VEDUTA_COMMAND, wait_for_process

LABEL_BUDGETS = {"houses": 80, "rsscn7": 120, "intel": 160}
BATCH_SIZE = 20
SEED_COUNT = 3
RANDOM_ORDER_COUNT = 3


def simulate_labelling(dataset_name: str, backbone: str | None, seed: int) -> list[float]:
    """Return the accuracy in percent after labelling the suggested photos, as many random photos,
    and twice as many random photos.
    """
    true_labels, budget = map_paths_to_labels(dataset_name), LABEL_BUDGETS[dataset_name]
    with tempfile.TemporaryDirectory() as work_directory, cache_network_outputs():
        csv_path = Path(work_directory, "labels.csv")
        review = veduta.Review(true_labels, csv_path, backbone=backbone, seed=seed)

        def measure_accuracy(batches: Iterable[Sequence[Path]]) -> float:
            """Label `batches`, score the predictions, and undo the labels."""
            for paths in batches:
                for label in dict.fromkeys(true_labels[path] for path in paths):
                    review.label([path for path in paths if true_labels[path] == label], label)
            is_correct = [true_labels[path] == label for path, label in review.guesses().items()]
            while review.undo():
                pass
            return 100 * np.mean(is_correct)

        random_orders = [
            np.random.default_rng([seed, order_index]).permutation(review.photos)
            for order_index in range(RANDOM_ORDER_COUNT)
        ]
        return [
            measure_accuracy(review.suggest(BATCH_SIZE) for _ in range(budget // BATCH_SIZE)),
            np.mean([measure_accuracy([order[:budget]]) for order in random_orders]),
            np.mean([measure_accuracy([order[: 2 * budget]]) for order in random_orders]),
        ]


def measure_label_efficiency() -> str:
    rows = []
    for backbone in None, "mobilenet", "mobilenetv4", "dinov2", "siglip":
        row = [f"`{backbone}`" if backbone else "None"]
        for dataset_name in LABEL_BUDGETS:
            seeds = range(1 if backbone else SEED_COUNT)
            runs = [simulate_labelling(dataset_name, backbone, seed) for seed in seeds]
            row.append("**{:.1f}**; {:.1f}, {:.1f}".format(*np.mean(runs, axis=0)))
            print(backbone, dataset_name, np.round(runs, 1).tolist(), flush=True)
        rows.append(row)
    columns = (f"{name}, {budget} labels" for name, budget in LABEL_BUDGETS.items())
    return format_table(["Backbone", *columns], rows)


class ReviewClient:
    """Starts `veduta review`, and sends it the requests that its page would. Needs Unix."""

    def __init__(self, work_directory: Path) -> None:
        self.start_time = time.perf_counter()
        options = "--labels", work_directory / "labels.csv", "--no-browser"
        command = [*VEDUTA_COMMAND, "review", work_directory / "photos", *options]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert self.process.stderr is not None
        self.url = self.process.stderr.readline().split()[-1]

    def post_action(self, action: str, **parameters: object) -> dict:
        headers = {"Origin": self.url.rsplit("/", 2)[0], "Content-Type": "application/json"}
        request = Request(self.url + action, json.dumps(parameters).encode(), headers)
        with urlopen(request) as response:
            return json.load(response)

    def wait_until(self, condition: Callable[[dict], object]) -> float:
        """Poll until the server's state meets `condition`. Return the seconds since start-up."""
        while not condition(self.post_action("state")["state"]):
            time.sleep(0.25)
        return time.perf_counter() - self.start_time

    def fetch_round(self) -> list[dict]:
        sections = self.post_action("round")["result"]
        return [photo for section in sections for photo in section["photos"]]

    def measure_first_thumbnails(self) -> float:
        """Return the seconds from start-up until the first 24 thumbnails have loaded."""
        self.wait_until(lambda state: state["encoded"])
        for photo in self.fetch_round()[:24]:
            urlopen(f"{self.url}thumbnail/{photo['number']}").read()
        return time.perf_counter() - self.start_time

    def measure_max_latency(self) -> float:
        """Label six rounds, and return the seconds of the slowest "label" or "round" request."""
        latencies = []
        for _ in range(6):
            request_time, photos = time.perf_counter(), self.fetch_round()
            latencies.append(time.perf_counter() - request_time)
            for label in {photo["name"].split("-")[0] for photo in photos}:
                indices = [
                    photo["number"] for photo in photos if photo["name"].startswith(f"{label}-")
                ]
                request_time = time.perf_counter()
                self.post_action("label", name=label, photos=indices)
                latencies.append(time.perf_counter() - request_time)
        return max(latencies)

    def stop_server(self) -> float:
        """Kill the server, and return its peak memory in MB."""
        self.process.kill()
        _, peak_megabytes = wait_for_process(self.process)
        return peak_megabytes


def write_collection(directory: Path, photo_count: int) -> None:
    """Copy miniplaces' photos, cyclically, with one of ten labels as each file name's prefix."""
    paths, labels = load_split("miniplaces", "spare")
    merged_labels = np.unique(labels, return_inverse=True)[1] % 10
    order = np.random.default_rng(0).permutation(len(paths))
    for index, row in enumerate(islice(cycle(order), photo_count)):
        destination = directory / str(index // 1000) / f"k{merged_labels[row]}-{index}.jpg"
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_bytes(paths[row].read_bytes())


def measure_large_collections() -> str:
    rows = []
    for photo_count in 20_000, 200_000:
        with tempfile.TemporaryDirectory() as work_directory:
            write_collection(Path(work_directory, "photos"), photo_count)
            client = ReviewClient(Path(work_directory))
            cold_start_seconds = client.measure_first_thumbnails()
            encoding_seconds = client.wait_until(lambda state: not state["busy"])
            max_latency = client.measure_max_latency()
            peak_megabytes = client.stop_server()
            client = ReviewClient(Path(work_directory))
            warm_start_seconds = client.measure_first_thumbnails()
            peak_megabytes = max(peak_megabytes, client.stop_server())
        rows.append(
            [
                f"{photo_count:,}",
                f"{cold_start_seconds:.1f}",
                f"{encoding_seconds:.0f}",
                f"{warm_start_seconds:.1f}",
                f"{max_latency:.2f}",
                f"{peak_megabytes:,.0f}",
            ]
        )
        print(rows[-1], flush=True)
    header = "First thumbnails, s", "All encoded, s", "Second start, s", "Slowest refit, s"
    return format_table(["Photos", *header, "Peak MB"], rows)


SECTIONS = {"labelling": measure_label_efficiency, "scale": measure_large_collections}

if __name__ == "__main__":
    for name, text in run_sections(__doc__, SECTIONS):
        write_block("review.md", name, text)
