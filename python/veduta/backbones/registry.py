"""The named pretrained networks, and their download from the Hugging Face hub."""

import errno
import hashlib
import logging
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from veduta.backbones.session import summarise_error
from veduta.runtime.errors import BackboneError, import_extra

# A key of `PRETRAINED_SPECS`, a directory of such weights, an ONNX file or a timm model.
type BackboneName = str | os.PathLike[str]
type WeightSource = PretrainedSpec | Path

WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.json"
DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT


class PretrainedSpec(NamedTuple):
    """`megabytes` and `sha256` describe each file, by name."""

    repository: str
    revision: str
    megabytes: dict[str, int]
    sha256: dict[str, str]

    @property
    def origin(self) -> str:
        return f"{self.repository}@{self.revision}"


PRETRAINED_SPECS = {
    "mobilenet": PretrainedSpec(
        "timm/mobilenetv3_small_100.lamb_in1k",
        "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
        {WEIGHTS_FILE: 10},
        {WEIGHTS_FILE: "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697"},
    ),
    "mobilenetv4": PretrainedSpec(
        "timm/mobilenetv4_conv_small.e2400_r224_in1k",
        "331fb803779522b685cf942e15f914fb6741c1eb",
        {WEIGHTS_FILE: 15},
        {WEIGHTS_FILE: "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4"},
    ),
    "dinov2": PretrainedSpec(
        "timm/vit_small_patch14_dinov2.lvd142m",
        "4610ca143709d58a633b6397a74412c2c3842454",
        {WEIGHTS_FILE: 88},
        {WEIGHTS_FILE: "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081"},
    ),
    "siglip": PretrainedSpec(
        "google/siglip-base-patch16-224",
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
        {WEIGHTS_FILE: 813, TOKENIZER_FILE: 2},
        {
            WEIGHTS_FILE: "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
            TOKENIZER_FILE: "c6e405cb7c670d56636a9402c81023a55bc6c3c53d89cf02b92f5c5005bfe920",
        },
    ),
}


def resolve_weight_source(name: BackboneName) -> WeightSource | None:
    """Return the registered network called `name`, or else the directory, or else `None`."""
    if isinstance(name, str) and name.lower() in PRETRAINED_SPECS:
        return PRETRAINED_SPECS[name.lower()]
    return Path(name) if Path(name).is_dir() else None


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download_weights(spec: PretrainedSpec) -> Path:
    """Download any missing files into the hub's cache, verify all, and return their directory."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    hub = import_extra("huggingface_hub", "backbone", "downloading a network")
    location = {"repo_id": spec.repository, "revision": spec.revision}
    paths = {name: hub.try_to_load_from_cache(filename=name, **location) for name in spec.sha256}
    if missing := [name for name, path in paths.items() if not isinstance(path, str)]:
        megabytes = sum(spec.megabytes[name] for name in missing)
        hub_cache = Path(hub.constants.HF_HUB_CACHE)
        if hub.constants.HF_HUB_OFFLINE:
            raise BackboneError(
                f"{spec.repository} is not in {hub_cache}, and HF_HUB_OFFLINE forbids downloading "
                "it: unset that variable, or give --backbone a directory of its files"
            )
        disk_full_error = BackboneError(
            f"{spec.repository} needs {megabytes} MB in {hub_cache}: free some space, "
            "or set HF_HOME to a directory on another disk"
        )
        hub_cache.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(hub_cache).free < megabytes * 1e6:
            raise disk_full_error
        logging.getLogger("veduta").warning(
            "Downloading %s (%d MB) from huggingface.co, once.", spec.repository, megabytes
        )
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs every retry
        try:
            for name in missing:
                paths[name] = hub.hf_hub_download(filename=name, token=False, **location)
        except Exception as error:  # the hub's exceptions have no narrower base class
            if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
                raise disk_full_error from error
            raise BackboneError(
                f"cannot download {spec.repository} ({summarise_error(error.__cause__ or error)}): "
                "check the connection and run it again, or give --backbone a directory of its files"
            ) from error
    for name, path in paths.items():
        if compute_sha256(path := Path(path)) != spec.sha256[name]:
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            raise BackboneError(
                f"the download of {spec.repository} was damaged, and is deleted: run it again"
            )
    return Path(paths[WEIGHTS_FILE]).parent
