"""Gemma 3: SigLIP on the image squeezed to a square, then the averages of squares of patches."""

from collections.abc import Callable
from math import isqrt
from typing import TYPE_CHECKING

import numpy as np

from unpad.arrays import Bytes, Floats
from unpad.graph import Builder, Graph, Weight
from unpad.models import weights
from unpad.models.architecture import Tensors
from unpad.models.config import Config, divide
from unpad.models.vision import language, siglip
from unpad.models.vision.base import FEATURES, HIDDEN, PATCHES, Family, Layout, Settings, Vision
from unpad.models.vision.pixels import BILINEAR, Pixels
from unpad.models.vision.stored import StoredTower
from unpad.models.weights import WeightSource
from unpad.ragged import Indices

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
_START, _IMAGE_TOKEN = "<start_of_image>", "<image_soft_token>"


class Gemma3(Vision):
    placeholder = _START
    bidirectional = True

    def __init__(self, stored: StoredTower) -> None:
        c, whole = stored.vision(_DEFAULTS), stored.whole
        self._side, self._size = siglip.side(c), c.size("image_size")
        across = isqrt(whole.size("mm_tokens_per_image", 256))
        merge = divide(self._side, across, "mm_tokens_per_image and the patches")
        super().__init__(stored, Pixels.of(stored.processor, c.size("patch_size"), merge, BILINEAR))
        key = whole.first_key("image_token_id", "image_token_index")
        self.image_token_id, self.max_rows = whole.size(key, 262144, least=0), across**2

        g, projector = Builder("tower"), Builder("projector")
        g.output(HIDDEN, siglip.build(g, c))
        x, eps = projector.input(HIDDEN, c.size("hidden_size")), c.number("layer_norm_eps", 1e-6)
        x = projector.rms_norm("mm_soft_emb_norm", x, eps, offset=0 if stored.is_gguf else 1)
        projector.output(FEATURES, projector.linear("mm_input_projection", x, stored.width))
        special = {"projection.weight": self._projection, **siglip.sources(stored, c)}
        self._set_tower(g.graph(), projector.graph(), self._side**2, special)

    @property
    def row_id(self) -> int:
        """Some checkpoints' embeddings end before the image token."""
        fits = self.image_token_id < self.stored.text.size("vocab_size")
        return self.image_token_id if fits else 0

    def layout(self, width: int, height: int) -> Layout:
        rows = self.stored.whole.get("image_token", _IMAGE_TOKEN) * self.max_rows
        return Layout(f"\n\n{_START}{rows}<end_of_image>\n\n", (self.max_rows,), (self._side**2,))

    def tiles(self, image: "Image") -> list[Bytes]:
        return [np.asarray(self.pixels.resize(image, self._size, self._size))]

    def rewrite(self, graph: Graph) -> Graph:
        return language.with_full_attention(super().rewrite(graph), lambda layer: True)

    def _inputs(self, tile: Bytes) -> dict[str, Floats]:
        return {PATCHES: self.pixels.patches(tile)}

    def _ids(self, tile: Bytes) -> Indices:
        y, x = self.pixels.coordinates(tile)
        return y * self._side + x

    def _merge(self, rows: Floats) -> Floats:
        return self._averages(rows)

    def _projection(self, weight: Weight) -> WeightSource:
        """It is stored as inputs by outputs, in a GGUF file too."""
        tensor = self.stored.tensor(weight.name, weight.shape[::-1])
        return weights.computed(weight, lambda: tensor.to_float32().T)


def _from_gguf(m: Config, tensors: Tensors, text: Config, token: Callable[[str], int]) -> Settings:
    side = m.size("image_size") // m.size("patch_size")
    # Some files' vocabularies end before the image token. Any special token can stand in for it.
    image_token = _IMAGE_TOKEN if token(_IMAGE_TOKEN) >= 0 else "<pad>"
    whole = {
        "mm_tokens_per_image": (side // m.size("projector.scale_factor", 4)) ** 2,
        "image_token": image_token,
        "image_token_id": token(image_token),
    }
    names = {r"projector\.mm_": "mm.", **siglip.gguf_names(m, tensors)}
    return Settings(whole=whole, names=names)


_TOWERS = ("vision_tower.vision_model.", "vision_tower.")
FAMILY = Family(
    Gemma3,
    model_types=("gemma3",),
    names={
        r"tower\.": "|".join(f"{it}|model.{it}" for it in _TOWERS),
        r"projector\.(mm_input_projection)\.": r"multi_modal_projector.\1_"
        r"|model.multi_modal_projector.\1_",
        r"projector\.": "multi_modal_projector.|model.multi_modal_projector.",
    },
    projector_type="gemma3",
    gguf_types=("gemma3",),
    marker=_START,
    from_gguf=_from_gguf,
)
