"""A disk cache of large networks' outputs, so that each photo is run once for all models.

The feature maps are stored in benches/out as float16. Timed code must not use this cache.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from veduta.backbones.session import Network
from veduta.files.atomic import open_atomic

from benches import OUTPUT_DIRECTORY

_MIN_GRAPH_BYTES = 20_000_000


@contextmanager
def cache_network_outputs() -> Iterator[None]:
    run_uncached = Network.run

    def run_cached(network: Network, pixels: np.ndarray) -> np.ndarray:
        if len(network.graph) < _MIN_GRAPH_BYTES:
            return run_uncached(network, pixels)
        network_key = f"{network.name} {len(network.graph)}".encode()
        key = hashlib.md5(network_key + pixels.tobytes()).hexdigest()
        if not (path := OUTPUT_DIRECTORY / "cells" / key[:2] / key).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(path) as file:
                np.save(file, run_uncached(network, pixels).astype(np.float16))
        return np.load(path).astype(np.float32)

    with patch.object(Network, "run", run_cached):
        yield
