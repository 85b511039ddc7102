"""Muse Glimmer's text model with an LM head. transformers has one only beside the vision tower."""

from torch import nn
from transformers import GenerationMixin, MuseGlimmerTextConfig
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.muse_glimmer import modeling_muse_glimmer as modeling


class MuseGlimmerText(modeling.MuseGlimmerPreTrainedModel, GenerationMixin):
    config: MuseGlimmerTextConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = modeling.MuseGlimmerTextModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_config(cls, config):
        return cls(config)

    def forward(self, input_ids, **options):
        output, cap = self.model(input_ids, **options), self.config.final_logit_softcapping
        logits = self.lm_head(output.last_hidden_state) * self.config.output_multiplier
        name = "cache" if hasattr(output, "cache") else "past_key_values"  # as in transformers 5.17
        cache = {name: getattr(output, name)}
        return CausalLMOutputWithPast(logits=cap * (logits / cap).tanh(), **cache)
