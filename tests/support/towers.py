"""Runs a vision tower by itself, and compares it with transformers'."""

from functools import cache

import numpy as np
import torch

from tests.support.vision_zoo import picture, seeing
from unpad.checkpoint import open_checkpoint
from unpad.config import EngineConfig
from unpad.frontend.devices import create_backend
from unpad.models import load_model
from unpad.models.vision.loading import ImageOptions
from unpad.ragged import StateMap, indices

SIZES = ((70, 40), (33, 150), (5, 5), (301, 200), (400, 9))


def encoder(vision, **options):
    """Returns a function from images to their features."""
    config = EngineConfig(**{"kv_dtype": "float32", "threads": 1, "step_tokens": 4096, **options})
    backend = create_backend(vision.tower, config, "tower")
    backend.load([], 0, vision.tower.context)

    def run(graph, batch):
        return backend.launch(graph, batch, StateMap((), indices(()), indices(())), [])().outputs

    def encode(*images):
        tiles = [tile for image in images for tile in vision.tiles(image)]
        return np.concatenate(vision.encode(tiles, run, 50))

    return encode


def vision_of(source, **options):
    return load_model(open_checkpoint(source), images=ImageOptions(**options)).require_vision()


@cache
def expected(name, size):
    """transformers' features, and its ids for the placeholder alone."""
    tiny = seeing(name)
    inputs = dict(tiny.process(vision_of(tiny.folder).placeholder, [picture(*size)]))
    ids = inputs.pop("input_ids")[0].tolist()
    wanted = {key: it for key, it in inputs.items() if key.startswith(("pixel", "image"))}
    with torch.no_grad():
        output = tiny.model.model.get_image_features(**wanted, return_dict=True)
    slots = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
    return np.hstack([torch.cat(list(it)).reshape(-1, 96).numpy() for it in slots]), ids


def check_tower(name, vision, atol=2e-4, **options):
    encode, tokenizer = encoder(vision, **options), seeing(name).tokenizer
    for size in SIZES:
        features, ids = expected(name, size)
        np.testing.assert_allclose(encode(picture(*size)), features, atol=atol)
        assert tokenizer.encode(vision.layout(*size).text) == ids
        assert sum(vision.layout(*size).tile_rows) == ids.count(vision.image_token_id)
