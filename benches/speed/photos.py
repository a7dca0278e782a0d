"""JPEG decoding against OpenCV, and duplicate detection against hashing with Pillow."""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
import veduta

from benches.common.datasets import load_split, require_directory
from benches.common.timing import Comparison
from benches.speed.peer_commands import hash_photos


def generate_comparisons() -> Iterator[Comparison]:
    cv2.setNumThreads(1)
    for description, path in (
        ("256×256", load_split("scene8", "test").photos[0]),
        ("9 megapixels", veduta.find_photos(require_directory("drone"))[0]),
    ):
        run_veduta = partial(veduta.read_image, path)
        run_baseline = partial(cv2.imread, path, cv2.IMREAD_COLOR_RGB)
        yield Comparison(
            f"`read_image`, a JPEG of {description}",
            run_veduta,
            "OpenCV `imread`",
            run_baseline,
            quality=f"{np.mean(run_veduta() == run_baseline()):.1%} of values agree",
        )
    directory = require_directory("scene15")
    findings = veduta.audit([directory])
    yield Comparison(
        "`audit`, scene15's 4,485 small photos",
        partial(veduta.audit, [directory], n_jobs=1),
        "MD5 and a difference hash, with Pillow",
        partial(hash_photos, 1, directory),
        quality=f"{len(findings['exact_duplicates'])} exact and "
        f"{len(findings['near_duplicates'])} near groups; the baseline compares nothing",
        is_headline=True,
    )
