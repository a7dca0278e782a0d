"""A tiny model with SigLIP's architecture, whose weights are constructed to classify colours."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
WIDTH = 16
MLP_WIDTH = 32
HEAD_COUNT = 2
SIDE = 64
PATCH_SIDE = 16
CONTEXT_LENGTH = 16
VOCABULARY = ["<unk>", "</s>", *COLOURS]
# It maps RGB to zero-mean embeddings, whose directions a layer norm preserves.
CHROMA = np.pad(np.kron(np.eye(3) - 1 / 3, [1, -1]), ((0, 0), (0, WIDTH - 6)))
# The component that every photo and text has.
GENERIC_DIRECTION = np.eye(WIDTH)[6] - np.eye(WIDTH)[7]


def write_tiny_siglip(directory, noise=0.01):
    """With a large `noise`, every weight affects the output, which no longer encodes colour."""
    rng, weights, identity = np.random.default_rng(0), {}, np.eye(WIDTH)

    def set_weight(name, value):
        weights[name] = (value + noise * rng.normal(size=np.shape(value))).astype(np.float32)

    def set_layer(name, matrix):
        set_weight(f"{name}.weight", matrix)
        set_weight(f"{name}.bias", np.zeros(len(matrix)))

    def set_mlp(block):
        set_layer(f"{block}.mlp.fc1", np.zeros((MLP_WIDTH, WIDTH)))
        set_layer(f"{block}.mlp.fc2", np.zeros((WIDTH, MLP_WIDTH)))

    for tower in "vision_model", "text_model":
        block = f"{tower}.encoder.layers.0"
        set_mlp(block)
        for name in "layer_norm1", "layer_norm2":
            set_layer(f"{block}.{name}", np.ones(WIDTH))
        # Text attends to all its tokens uniformly.
        for name, gain in {"q": 0, "k": 0, "v": 1, "out": 8 * (tower == "text_model")}.items():
            set_layer(f"{block}.self_attn.{name}_proj", gain * identity)
    filters = CHROMA.T[:, :, None, None] * np.ones((PATCH_SIDE, PATCH_SIDE))
    set_layer("vision_model.embeddings.patch_embedding", filters)
    positions = np.tile(100 * GENERIC_DIRECTION, ((SIDE // PATCH_SIDE) ** 2, 1))
    set_weight("vision_model.embeddings.position_embedding.weight", positions)
    for name in (
        "vision_model.post_layernorm",
        "vision_model.head.layernorm",
        "text_model.final_layer_norm",
    ):
        set_layer(name, np.ones(WIDTH))
    set_weight("vision_model.head.probe", np.zeros((1, 1, WIDTH)))
    set_weight(
        "vision_model.head.attention.in_proj_weight", np.vstack([identity, identity, identity])
    )
    set_weight("vision_model.head.attention.in_proj_bias", np.zeros(3 * WIDTH))
    set_layer("vision_model.head.attention.out_proj", identity)
    set_mlp("vision_model.head")
    set_layer("text_model.head", identity)
    weights["text_model.embeddings.token_embedding.weight"] = np.float32(
        [0 * GENERIC_DIRECTION, 0 * GENERIC_DIRECTION, *(np.array(list(COLOURS.values())) @ CHROMA)]
    )
    positions = np.zeros((CONTEXT_LENGTH, WIDTH), np.float32)
    positions[-1] = GENERIC_DIRECTION / 100
    weights["text_model.embeddings.position_embedding.weight"] = positions
    weights |= {"logit_scale": np.log([20], dtype="f"), "logit_bias": np.float32([-10])}
    directory.mkdir(exist_ok=True)
    save_file(weights, directory / "model.safetensors")

    shape = {
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_attention_heads": HEAD_COUNT,
        "num_hidden_layers": 1,
    }
    config = {
        "model_type": "siglip",
        "vision_config": shape | {"image_size": SIDE, "patch_size": PATCH_SIDE},
        "text_config": shape
        | {"vocab_size": len(VOCABULARY), "max_position_embeddings": CONTEXT_LENGTH},
    }
    (directory / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unk>")
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.Lowercase(),
        pre_tokenizers.Whitespace(),
    )
    tokenizer.post_processor = processors.TemplateProcessing([{"seq": "A"}, {"ids": [1]}])
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def generate_swatch(colour, rng):
    """Return low-frequency noise on `colour`, or on grey if it is not in `COLOURS`."""
    tint = 90 + 110 * np.array(COLOURS.get(colour, (0.4,) * 3)) + rng.normal(0, 4, 3)
    texture = np.asarray(Image.fromarray(rng.normal(0, 22, (8, 8)).astype("f")).resize((96, 96)))
    return (tint + texture[:, :, None]).clip(0, 255).astype(np.uint8)


def write_swatches(directory, counts, seed=0):
    """Write `counts[colour]` swatches of each colour, named "{colour}-{seed}-{index}.png"."""
    rng = np.random.default_rng(seed)
    directory.mkdir(exist_ok=True)
    for colour, count in counts.items():
        for index in range(count):
            Image.fromarray(generate_swatch(colour, rng)).save(
                directory / f"{colour}-{seed}-{index}.png"
            )
    return directory
