"""SigLIP's text tower, which embeds texts in the same space as photos.

The logit that a text matches a photo is `scale` × their cosine + `bias`.
"""

import re
from collections.abc import Sequence

import numpy as np

from veduta.backbones.cache import load_text_tower
from veduta.backbones.registry import BackboneName, resolve_weight_source
from veduta.backbones.session import open_session
from veduta.runtime.arrays import Array, Float32Array, normalise_rows
from veduta.runtime.errors import BackboneError, DataError, import_extra
from veduta.runtime.parallel import ExecutionContext

# SigLIP was trained on texts padded with the end token.
_PADDING_TOKEN = "</s>"
_CAPTION_PATTERN = re.compile(r"\b(photo|photograph|picture|image|view)s? of\b", re.IGNORECASE)
_DETERMINER_PATTERN = re.compile(r"(an?|the|some)\s", re.IGNORECASE)


class TextEncoder:
    def __init__(self, backbone: BackboneName) -> None:
        if not (source := resolve_weight_source(backbone)):
            raise BackboneError(
                f"{backbone} has no text encoder: use siglip, or a directory of its files"
            )
        tokenizers = import_extra("tokenizers", "backbone", "encoding text")
        tower = load_text_tower(source)
        self.origin, self.scale, self.bias = tower["origin"], tower["scale"], tower["bias"]
        self._graph, self._context_length = tower["graph"], tower["length"]
        self._tokenizer = tokenizers.Tokenizer.from_str(str(tower["tokenizer"], "utf-8")).compile()

    def embed_texts(self, texts: Sequence[str]) -> Float32Array:
        """Return one unit-length row for each class name or description in `texts`."""
        inputs = [{"input": self._tokenise_text(text)} for text in texts]
        session = open_session(self.origin, self._graph.tobytes())
        rows = ExecutionContext.from_current_thread().map_items(
            lambda text_input: session.run(None, text_input)[0], inputs, "Encoding text"
        )
        return normalise_rows(np.concatenate(list(rows)))

    def _tokenise_text(self, text: str) -> Array:
        token_ids = self._tokenizer.encode(build_caption(text)).ids
        max_length = self._context_length
        if len(token_ids) > max_length:
            raise DataError(
                f"the description {text[:40]!r}... has {len(token_ids)} tokens, and the network "
                f"accepts {max_length}: shorten it to about {max_length * 5 // 8} words"
            )
        padding = [self._tokenizer.token_to_id(_PADDING_TOKEN)] * (max_length - len(token_ids))
        return np.array([token_ids + padding], np.int64)


def build_caption(text: str) -> str:
    """Apply the prompt template "a photo of a ...", unless `text` is already a caption."""
    text = text.replace("_", " ").strip()
    if _CAPTION_PATTERN.search(text):
        return text
    if _DETERMINER_PATTERN.match(text):
        return f"a photo of {text}."
    return f"a photo of {'an' if text[:1].lower() in 'aeio' else 'a'} {text}."
