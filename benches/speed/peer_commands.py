"""Baseline scripts: what a competent user would write in place of veduta's commands.

    python benches/speed/peer_commands.py COMMAND THREAD_COUNT ARGUMENT...

Start-up is timed, so each command imports only what it needs. Nothing here imports veduta or the
other benchmark modules.
"""

import csv
import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import Image

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

INPUT_SIDE = 224
# ImageNet normalisation, as one multiplication and one subtraction.
INPUT_GAIN = 1 / (255 * np.float32([0.229, 0.224, 0.225]))[:, None, None]
INPUT_SHIFT = 255 * np.float32([0.485, 0.456, 0.406])[:, None, None] * INPUT_GAIN


def map_in_threads(function: Callable, items: Sequence, thread_count: int) -> list:
    """One photo per thread is faster than ONNX Runtime's intra-operator threads."""
    if thread_count == 1:
        return list(map(function, items))
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))


def find_jpegs(path: str | Path) -> list[Path]:
    return sorted(Path(path).rglob("*.jpg")) if Path(path).is_dir() else [Path(path)]


def import_opencv():
    import cv2

    cv2.setNumThreads(1)
    return cv2


def preprocess_photo(photo: Path | Image.Image, mirror: bool = False) -> np.ndarray:
    """Return a network input, (1, 3, 224, 224), using reduced-size JPEG decoding."""
    import cv2

    with nullcontext(photo) if isinstance(photo, Image.Image) else Image.open(photo) as image:
        image.draft(None, (INPUT_SIDE, INPUT_SIDE))
        pixels = np.asarray(image)
    # Area averaging is slower, and needed only where linear interpolation would skip pixels.
    interpolation = cv2.INTER_AREA if max(pixels.shape) > 2 * INPUT_SIDE else cv2.INTER_LINEAR
    pixels = cv2.resize(pixels, (INPUT_SIDE, INPUT_SIDE), None, 0, 0, interpolation)
    planes = np.stack(cv2.split(cv2.flip(pixels, 1) if mirror else pixels))
    return (planes * INPUT_GAIN - INPUT_SHIFT)[None]


def open_session(graph: str | Path | bytes):
    import onnxruntime

    import_opencv()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options)


def extract_features(
    session, photos: Sequence, thread_count: int, mirror: bool = False
) -> np.ndarray:
    input_name = session.get_inputs()[0].name

    def embed_photo(photo: Path | Image.Image) -> np.ndarray:
        return session.run(None, {input_name: preprocess_photo(photo, mirror)})[0][0]

    return np.stack(map_in_threads(embed_photo, photos, thread_count))


def fit_logistic_regression(views: Sequence[np.ndarray], labels: Sequence[str] | np.ndarray):
    """Fit to standardised features. `views` has those of the photos, and optionally those of their
    mirror images. The penalty is cross-validated, which also estimates the accuracy.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, StratifiedKFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    folds = [
        (np.concatenate([train_rows + view * len(labels) for view in range(len(views))]), test_rows)
        for train_rows, test_rows in StratifiedKFold(3).split(views[0], labels)
    ]
    search = GridSearchCV(LogisticRegression(max_iter=500), {"alpha": [1000, 100, 10]}, cv=folds)
    model = make_pipeline(StandardScaler(), search)
    return model.fit(np.vstack(views), np.tile(labels, len(views)))


def train_head(thread_count: int, graph_path: str, photo_directory: str, head_path: str) -> None:
    photos, session = find_jpegs(photo_directory), open_session(graph_path)
    views = [extract_features(session, photos, thread_count, mirror) for mirror in (False, True)]
    scaler, search = fit_logistic_regression(views, [photo.parent.name for photo in photos])
    classifier = search.best_estimator_
    weights = classifier.coef_ / scaler.scale_
    biases = classifier.intercept_ - weights @ scaler.mean_
    np.savez(head_path, weights=weights, biases=biases, classes=classifier.classes_)


def predict_labels(thread_count: int, graph_path: str, head_path: str, photo_path: str) -> None:
    photos, head = find_jpegs(photo_path), np.load(head_path)
    features = extract_features(open_session(graph_path), photos, thread_count)
    scores = features @ head["weights"].T + head["biases"]
    csv.writer(sys.stdout).writerows(zip(photos, head["classes"][scores.argmax(1)], strict=True))


def build_index(thread_count: int, graph_path: str, photo_directory: str, index_path: str) -> None:
    photos = find_jpegs(photo_directory)
    vectors = extract_features(open_session(graph_path), photos, thread_count)
    vectors -= (centre := vectors.mean(axis=0))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    np.savez(index_path, vectors=vectors, centre=centre, paths=list(map(str, photos)))


def search_index(thread_count: int, graph_path: str, index_path: str, query_path: str) -> None:
    queries, index = find_jpegs(query_path), np.load(index_path)
    features = extract_features(open_session(graph_path), queries, thread_count)
    similarities = (features - index["centre"]) @ index["vectors"].T
    nearest_paths = index["paths"][np.argsort(-similarities)[:, :10]]
    for query, matches in zip(queries, nearest_paths, strict=True):
        csv.writer(sys.stdout).writerows((query, match) for match in matches)


def hash_photos(thread_count: int, photo_directory: str | Path) -> None:
    """Compute each file's MD5 and 64-bit difference hash, without comparing them."""

    def hash_photo(path: Path) -> tuple[bytes, np.ndarray]:
        with Image.open(path) as image:
            thumbnail = np.asarray(image.convert("L").resize((9, 8), Image.Resampling.LANCZOS))
        digest = hashlib.md5(path.read_bytes()).digest()
        return digest, np.packbits(thumbnail[:, 1:] > thumbnail[:, :-1])

    map_in_threads(hash_photo, find_jpegs(photo_directory), thread_count)


def detect_canny_edges(grey_pixels: np.ndarray, threshold: float = 100) -> np.ndarray:
    import cv2

    blurred = cv2.GaussianBlur(grey_pixels, (0, 0), 2)
    return cv2.Canny(blurred, 0.4 * threshold, threshold, L2gradient=True)


def write_edge_maps(thread_count: int, photo_path: str, output_directory: str) -> None:
    cv2 = import_opencv()

    def write_edge_map(path: Path) -> None:
        edges = detect_canny_edges(cv2.imread(path, cv2.IMREAD_GRAYSCALE))
        cv2.imwrite(f"{output_directory}/{path.stem}.png", edges)

    map_in_threads(write_edge_map, find_jpegs(photo_path), thread_count)


# Keyed by the veduta command that each one replaces.
COMMANDS = {
    "train": train_head,
    "predict": predict_labels,
    "index": build_index,
    "similar": search_index,
    "check": hash_photos,
    "contours": write_edge_maps,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
