"""Accuracy against inference time on seven datasets, for docs/benchmarks.md and the README's chart.

Run the steps in order:

    accuracy [METHOD ...]   train and test, and save the models in benches/out
    time [METHOD ...]       time decoding and inference, on one thread
    report                  update seven.json, the table and the chart

A METHOD is a name such as default, default+siglip or MobileNetV3-small. Methods that are not rerun
keep their results in seven.json. Times are comparable only if they come from one machine.
"""

import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import veduta
from threadpoolctl import threadpool_limits
from veduta.backbones.registry import PRETRAINED_SPECS

from benches import DOCS_DIRECTORY, OUTPUT_DIRECTORY
from benches.common.baselines import (
    INT8_SUFFIX,
    MOBILENET_V3,
    MOBILENET_V4,
    TIMM_MODELS,
    TRANSFORMERS,
    embed_photos,
    fit_classifier,
)
from benches.common.datasets import ALL_DATASETS, SMALL_DATASETS, load_split
from benches.common.doc_tables import build_parser, format_table, write_block
from benches.common.feature_cache import cache_network_outputs
from benches.common.models import classify_photos, compute_balanced_accuracy, train_model
from benches.common.timing import measure_median_seconds

VEDUTA_METHODS = [*veduta.PRESETS, *(f"default+{backbone}" for backbone in PRETRAINED_SPECS)]
BASELINE_METHODS = [*TIMM_MODELS, *(name + INT8_SUFFIX for name in (MOBILENET_V4, *TRANSFORMERS))]
TESTED_METHODS = [*VEDUTA_METHODS, *BASELINE_METHODS]
# The baselines are also timed in their other numerical precision.
TIMED_METHODS = [*TESTED_METHODS, MOBILENET_V3 + INT8_SUFFIX, *TRANSFORMERS]
RESULT_DIRECTORY = OUTPUT_DIRECTORY / "classification"
SUMMARY_PATH = Path(__file__).with_name("seven.json")
FAST_SAMPLE_SIZE = 48
SLOW_SAMPLE_SIZE = 4


def get_result_path(method: str, step: str) -> Path:
    return RESULT_DIRECTORY / f"{method} {step}.json"


def get_model_path(method: str, dataset_name: str) -> Path:
    return RESULT_DIRECTORY / f"{method} {dataset_name}.veduta"


def predict_test_split(
    method: str, dataset_name: str, n_jobs: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each test photo's predicted label, and whether a network predicted it."""
    photos = load_split(dataset_name, "test").photos
    if method not in VEDUTA_METHODS:
        features = embed_photos(method, photos, n_jobs, grey=dataset_name == "scene15")
        predicted = fit_classifier(method, dataset_name, n_jobs).predict(features)
        return predicted, np.ones(len(photos), bool)
    preset, _, backbone = method.partition("+")
    train_set = load_split(dataset_name, "train")
    model = train_model(train_set, n_jobs, preset=preset, backbone=backbone or None)
    model.save(get_model_path(method, dataset_name))
    predictions = classify_photos(model, photos, n_jobs)
    return predictions.labels, predictions.is_deferred


def measure_accuracy(method: str, n_jobs: int) -> None:
    results = {}
    for dataset_name in ALL_DATASETS:
        with (
            cache_network_outputs(),
            warnings.catch_warnings(action="ignore"),
            threadpool_limits(n_jobs),
        ):
            predicted, is_deferred = predict_test_split(method, dataset_name, n_jobs)
        labels = load_split(dataset_name, "test").labels
        accuracy = 100 * compute_balanced_accuracy(labels, predicted)
        deferred_rows = np.flatnonzero(is_deferred).tolist()
        results[dataset_name] = {"accuracy": accuracy, "deferred_rows": deferred_rows}
        summary = f"{accuracy:.2f}, {is_deferred.mean():.0%} by a network"
        print(f"{method}, {dataset_name}: {summary}", flush=True)
    get_result_path(method, "accuracy").write_text(json.dumps(results))


def measure_latency(method: str, dataset_name: str) -> float:
    """Return the mean milliseconds per test photo, excluding a baseline's logistic regression.

    Photos that reach a large network and those that do not are timed as separate strata, which
    needs far fewer samples.
    """
    paths = np.array(load_split(dataset_name, "test").photos)
    order = np.random.default_rng(0).permutation(len(paths))
    is_slow = np.full(len(paths), method.startswith(tuple(TRANSFORMERS)))
    if method in VEDUTA_METHODS:
        model = veduta.load(get_model_path(method, dataset_name))
        run_inference = partial(model.predict, n_jobs=1)
        if model.is_cascade:
            results = json.loads(get_result_path(method, "accuracy").read_text())
            is_slow[results[dataset_name]["deferred_rows"]] = True
    else:
        run_inference = partial(embed_photos, method, thread_count=1)
    milliseconds = 0.0
    for in_stratum, sample_size in (is_slow, SLOW_SAMPLE_SIZE), (~is_slow, FAST_SAMPLE_SIZE):
        if len(sample := paths[order[in_stratum[order]][:sample_size]]):
            run_inference(sample[:1])
            (seconds,) = measure_median_seconds(partial(run_inference, sample), budget_seconds=0.3)
            milliseconds += 1e3 * in_stratum.mean() * seconds / len(sample)
    return float(milliseconds)


def measure_latencies(methods: list[str]) -> None:
    latencies: dict[str, dict[str, float]] = {method: {} for method in methods}
    for dataset_name in ALL_DATASETS:
        for method in methods:
            latencies[method][dataset_name] = measure_latency(method, dataset_name)
    for method, results in latencies.items():
        get_result_path(method, "time").write_text(json.dumps(results))
        print(method, {name: round(latency, 2) for name, latency in results.items()}, flush=True)


def update_summary() -> dict[str, dict[str, dict[str, float]]]:
    """Merge new results into seven.json, and return it, keyed by method, step and dataset."""
    summary = json.loads(SUMMARY_PATH.read_text()) if SUMMARY_PATH.exists() else {}
    for method in TIMED_METHODS:
        for step in "accuracy", "time":
            if (path := get_result_path(method, step)).exists():
                summary.setdefault(method, {})[step] = {
                    dataset_name: round(result if step == "time" else result["accuracy"], 2)
                    for dataset_name, result in json.loads(path.read_text()).items()
                }
    SUMMARY_PATH.write_text(json.dumps(summary, indent=1) + "\n")
    return summary


def format_method(method: str) -> str:
    if method not in VEDUTA_METHODS:
        return method
    return " with ".join(f"`{name}`" for name in method.split("+"))


def write_report() -> None:
    from benches.accuracy.chart import draw_chart

    rows, points, summary = [], {}, update_summary()
    for method in TIMED_METHODS:
        if not (latencies := summary.get(method, {}).get("time")):
            continue
        cells = [""] * (len(ALL_DATASETS) + 1)
        mean_latency = np.mean([latencies[name] for name in SMALL_DATASETS])
        places_latency = latencies["miniplaces"]
        if accuracies := summary[method].get("accuracy"):
            mean_accuracy = np.mean([accuracies[name] for name in SMALL_DATASETS])
            places_accuracy = accuracies["miniplaces"]
            cells = [f"{accuracies[name]:.1f}" for name in SMALL_DATASETS]
            cells += [f"**{mean_accuracy:.1f}**", f"{places_accuracy:.1f}"]
            points[method] = (mean_latency, mean_accuracy), (places_latency, places_accuracy)
        rows.append([format_method(method), *cells, f"{mean_latency:.3g}", f"{places_latency:.3g}"])
    header = ["Method", *SMALL_DATASETS, "The six", "miniplaces", "ms, the six", "ms, miniplaces"]
    print(text := format_table(header, rows))
    write_block("benchmarks.md", "seven", text)
    draw_chart(points, VEDUTA_METHODS, DOCS_DIRECTORY / "accuracy-and-time.png")


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("step", choices=("accuracy", "time", "report"))
    parser.add_argument("methods", nargs="*", metavar="METHOD")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    RESULT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    if arguments.step == "accuracy":
        for method in arguments.methods or TESTED_METHODS:
            measure_accuracy(method, arguments.jobs)
    elif arguments.step == "time":
        measure_latencies(arguments.methods or TIMED_METHODS)
    else:
        write_report()


if __name__ == "__main__":
    main()
