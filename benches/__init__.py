"""Benchmarks. Run each as a module from the repository root: `python -m benches.speed.run`."""

import os
from pathlib import Path

# Set here, so that it precedes every import of ONNX Runtime or of an exporter that imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

ROOT_DIRECTORY = Path(__file__).resolve().parents[1]
DOCS_DIRECTORY = ROOT_DIRECTORY / "docs"
OUTPUT_DIRECTORY = ROOT_DIRECTORY / "benches" / "out"
