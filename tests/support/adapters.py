"""LoRA adapters with random weights, which peft makes, saves and runs."""

import copy
import json
import shutil
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from tests.support.engines import request_for
from tests.support.zoo import scratch_folder, tiny

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapted:
    folder: Path
    model: object  # peft's

    def logits(self, ids):
        with torch.no_grad():
            return self.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def edited(self, tensors=None, **settings):
        """A copy of the folder. `tensors` changes them in place."""
        folder = shutil.copytree(self.folder, scratch_folder() / "adapter")
        (folder / CONFIG).write_text(
            json.dumps(json.loads((folder / CONFIG).read_text()) | settings)
        )
        if tensors:
            tensors(stored := load_file(self.folder / WEIGHTS))
            save_file(stored, folder / WEIGHTS)
        return folder


def linear_layers(model):
    """All but the LM head and routers. peft's "all-linear" would take experts too."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and not name.endswith(("lm_head", "proj_out", "pooler.dense"))
    ]


def adapt(base, seed=0, *, strength=0.3, in_place=False, **settings):
    """`base` is a transformers model. By default every linear layer is adapted."""
    torch.manual_seed(seed)
    settings = {"r": 5, "lora_alpha": 7, "target_modules": linear_layers(base), **settings}
    # peft refuses Mamba's out_proj, which only its fused kernels would skip.
    allowed = mock.patch("peft.tuners.tuners_utils._check_lora_target_modules_mamba")
    with allowed, warnings.catch_warnings(action="ignore"), torch.no_grad():
        own = base if in_place else copy.deepcopy(base)
        model = peft.get_peft_model(own, peft.LoraConfig(**settings)).eval()
        for name, weight in model.named_parameters():
            if ".lora_B." in name:
                weight.normal_(0, strength * weight.shape[-1] ** -0.5)
        model.save_pretrained(folder := scratch_folder())
        if base.config.model_type == "mamba":  # its forward reads dt_proj's weight directly
            model.merge_adapter()
    return Adapted(folder, model)


@cache
def adapters_of(name):
    """Two for a model of the zoo, which differ in rank, scaling and layers."""
    base = tiny(name).model
    some = dict(r=18, use_rslora=True, lora_alpha=3, target_modules=linear_layers(base)[1::2])
    return {"all": adapt(base), "some": adapt(base, 1, **some)}


def folders(adapters):
    return {name: adapter.folder for name, adapter in adapters.items()}


def generate_together(llm, prompts, names, **options):
    """Each prompt with its own adapter, all submitted at once."""
    pairs = zip(prompts, names, strict=True)
    return llm._client.run([request_for(llm, it, adapter=name, **options) for it, name in pairs])
