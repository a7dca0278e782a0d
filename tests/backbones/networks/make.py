"""Record the outputs of the publishers' implementations, for test_architectures.py.

It needs torch, timm and transformers: PYTHONPATH=tests python tests/backbones/networks/make.py
"""

import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from support import tiny_siglip
from support.backbone_samples import EXPECTED_PATH, TEXTS, TINY_TOKENS, load_sample_pixels
from veduta.backbones.registry import PRETRAINED_SPECS


def standardise_pixels(pixels, mean, deviation):
    return torch.tensor((pixels / 255 - mean) / deviation).float().permute(2, 0, 1)[None]


def run_siglip(model, side, tokens):
    photo = model.vision_model(
        standardise_pixels(load_sample_pixels(side), 0.5, 0.5)
    ).pooler_output[0]
    return photo, model.text_model(torch.as_tensor(tokens)).pooler_output


outputs = {}
with torch.no_grad(), tempfile.TemporaryDirectory() as directory:
    for name in "mobilenet", "mobilenetv4", "dinov2":
        size = {"img_size": 224} if name == "dinov2" else {}
        model = timm.create_model(
            f"hf-hub:{PRETRAINED_SPECS[name].origin}", pretrained=True, **size
        ).eval()
        config = model.pretrained_cfg
        (cells,) = model.forward_features(
            standardise_pixels(load_sample_pixels(224), config["mean"], config["std"])
        )
        cells = cells[1:].reshape(16, 16, -1) if size else cells.permute(1, 2, 0)
        outputs[name] = cells[::3, ::3, :64]
    repository, revision, *_ = PRETRAINED_SPECS["siglip"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository, revision=revision)
    model = transformers.SiglipModel.from_pretrained(repository, revision=revision)
    tokens = tokenizer(TEXTS, padding="max_length").input_ids
    outputs["siglip"], outputs["siglip text"] = run_siglip(model, 224, tokens)
    model = transformers.SiglipModel.from_pretrained(
        tiny_siglip.write_tiny_siglip(Path(directory), 0.3)
    )
    outputs["tiny"], outputs["tiny text"] = run_siglip(model, tiny_siglip.SIDE, TINY_TOKENS)
np.savez_compressed(EXPECTED_PATH, **{name: values.numpy() for name, values in outputs.items()})
