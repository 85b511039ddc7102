"""The zoo's Qwen3.5 models with an MTP head, put together from transformers' own layers.

transformers has no such head, so this assembly is the reference for ours.
"""

import copy
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import nn

from tests.support import gguf_models
from tests.support import optional_gguf as gguf
from tests.support.engines import engine_of
from tests.support.zoo import Tiny, tiny

NAMES = ("qwen3_5", "qwen3_5_moe")
_IN_GGUF = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


class Head(nn.Module):
    """Its parameters have the names that follow "mtp." in a checkpoint."""

    def __init__(self, model):
        super().__init__()
        trunk, width = model.model, model.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            copy.deepcopy(trunk.norm) for _ in range(3)
        )
        self.fc = nn.Linear(2 * width, width, bias=False)
        attention = trunk.layers[model.config.layer_types.index("full_attention")]
        self.layers = nn.ModuleList([copy.deepcopy(attention)])

    def forward(self, model, ids, hidden):
        """Row p takes token p and `hidden`'s row p - 1."""
        before = torch.cat([torch.zeros_like(hidden[:1]), hidden[: len(ids) - 1]])
        embedded = self.pre_fc_norm_embedding(model.model.embed_tokens(torch.tensor(ids)))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(before)], 1))[None]
        axes = () if model.config.model_type == "qwen3_next" else (3,)
        angles = model.model.rotary_emb(x, torch.arange(len(ids)).expand(*axes, 1, -1))
        mask = torch.full((len(ids), len(ids)), -torch.inf).triu(1)[None, None]
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))[0]


@dataclass(frozen=True)
class Headed(Tiny):
    head: Head = None

    def hidden(self, ids):
        return self.model.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def draft_logits(self, computed, hidden, drafted):
        """After `drafted`, which the model has not seen. `hidden` has a row for each computed."""
        for count in range(1, len(drafted) + 1):
            own = self.head(self.model, computed + drafted[:count], hidden)
            hidden = torch.cat([hidden, own[-1:]])
        return self.model.lm_head(hidden[-1]).numpy()

    def gguf(self, edit=lambda metadata, tensors: None):
        config = self.config
        kind, layer = gguf_models.gguf_type(config), config["num_hidden_layers"]
        renamed = {}
        for name, tensor in self.head.state_dict().items():
            module, _, rest = name.partition(".")
            if module in _IN_GGUF:
                renamed[f"blk.{layer}.nextn.{_IN_GGUF[module]}.{rest}"] = tensor
            else:
                renamed[f"model.layers.{layer}.{rest.partition('.')[2]}"] = tensor
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
        table = gguf.get_tensor_name_map(architecture, layer + 1)

        def add_head(metadata, tensors):
            metadata |= {"block_count": layer + 1, "nextn_predict_layers": 1}
            metadata["attention.recurrent_layers"].append(False)
            for name, tensor in renamed.items():
                values = gguf_models._changed(kind, config, name, tensor.numpy())
                for part, piece in gguf_models._parts(kind, config, name, values):
                    tensors[table.get_name(part, (".weight",)) or part] = piece
            edit(metadata, tensors)

        return gguf_models.write_model(self, edit=add_head)


@cache
def headed(name):
    """Every weight matters, yet drafts are often right: model and head lean on the last token."""
    torch.manual_seed(1)
    model = copy.deepcopy(tiny(name).model)
    head, width = Head(model).eval(), model.config.hidden_size
    with torch.no_grad():
        model.model.embed_tokens.weight *= 60
        for parameter in head.parameters():
            if parameter.ndim == 1:
                parameter += 0.05 * torch.randn_like(parameter)
            else:
                parameter.normal_(0, 1.2 * parameter.shape[-1] ** -0.5)
        head.pre_fc_norm_embedding.weight.normal_(0, 0.05)
        head.fc.weight[:, :width] += 8 * torch.eye(width)

    def add_head(tensors):
        tensors["model.embed_tokens.weight"] = model.model.embed_tokens.weight.detach().numpy()
        for key, tensor in head.state_dict().items():
            tensors[f"mtp.{key}"] = np.ascontiguousarray(tensor.numpy())

    folder = tiny(name).edited(lambda config: config.update(mtp_num_hidden_layers=1), add_head)
    return Headed(folder.folder, model, head)


@contextmanager
def checking_drafts(llm, peer, atol=3e-4):
    """Holds each draft token's logits against the reference, since no output would show a fault."""
    proposer, seen = engine_of(llm)._speculator.proposer, []
    propose = proposer.propose

    def recording(proposals, params):
        samples = propose(proposals, [replace(it, keep_logits=True) for it in params])
        for it, sample in zip(proposals, samples, strict=True):
            seen.append((it.chunk, it.chunk.tokens + it.tokens, sample.logits))
        return samples

    proposer.propose = recording
    yield
    proposer.propose, hidden = propose, cache(torch.no_grad()(peer.hidden))
    assert any(len(drafted) > 1 for _, drafted, _ in seen)
    for chunk, drafted, logits in seen:
        ids, length = chunk.request.spec.prompt + chunk.seq.tokens, chunk.start
        expected = peer.draft_logits(ids[:length], hidden(tuple(ids))[:length], drafted)
        np.testing.assert_allclose(logits, expected, atol=atol)
