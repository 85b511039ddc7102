"""Running an op or a module packed and one sequence at a time, and comparing what comes out."""

from itertools import accumulate, pairwise

import torch


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def random_parents(draw, count):
    """A forest in depth-first order: mostly a chain, mostly one parent's children, or mixed."""
    style, parents, path = draw.choice(["chain", "fan", "mixed"]), [], [-1]
    for segment in range(count):
        depth = {"chain": len(path), "fan": 2}.get(style) if draw.random() < 0.8 else None
        del path[depth or draw.randint(1 + (segment == 1), len(path)) :]
        parents.append(path[-1])
        path.append(segment)
    return parents


def paths_of(offsets, parents):
    """For each segment, the rows of its ancestors and itself, and the number of its own."""
    paths = []
    for (start, stop), parent in zip(pairwise(offsets.tolist()), parents.tolist(), strict=True):
        paths.append(
            ([*(paths[parent][0] if parent >= 0 else ()), *range(start, stop)], stop - start)
        )
    return paths


def with_gradients(outputs, leaves):
    """The outputs, then each leaf's gradient under a fixed random weighting of the outputs."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=generator).to(y.device)).sum() for y in outputs)
    grads = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    return [*(y.detach() for y in outputs), *grads]


def assert_near(found, expected, tolerance=1e-4, floor=1e-7):
    """Each tensor is within the tolerance, relative to the largest expected element."""
    for place, (mine, theirs) in enumerate(zip(found, expected, strict=True)):
        assert mine.shape == theirs.shape, place
        if mine.numel():
            error, size = (mine.cpu().double() - theirs.cpu()).abs().max(), theirs.abs().max().cpu()
            assert error <= tolerance * size + floor, f"tensor {place} is off by {error} of {size}"


def tiny_mamba(kind, **changes):
    """transformers' Mamba or Mamba-2, with weights large enough for the scan to matter."""
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 6}
    if kind == "mamba2":
        sizes |= {"num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 8}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, "time_step_max": 1.0, **changes})
    return _randomised(transformers.AutoModelForCausalLM.from_config, config)


def tiny_hybrid(kind, **changes):
    """A hybrid, with a recurrent layer before an attention layer."""
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    sizes |= {"layer_types": ["linear_attention", "full_attention"], "attention_bias": True}
    if kind == "granitemoehybrid":
        sizes |= {"mamba_n_heads": 4, "mamba_d_state": 6, "mamba_chunk_size": 8}
        sizes |= {
            "num_local_experts": 3,
            "shared_intermediate_size": 8,
            "attention_multiplier": 0.4,
        }
    elif kind == "nemotron_h":
        del sizes["num_hidden_layers"]
        sizes["layers_block_type"] = [sizes.pop("layer_types")[0], "moe", "full_attention", "mlp"]
        sizes |= {"mamba_num_heads": 4, "mamba_head_dim": 5, "ssm_state_size": 6, "n_groups": 2}
        sizes |= {"n_routed_experts": 3, "moe_intermediate_size": 8, "head_dim": 6}
        sizes |= {"moe_shared_expert_intermediate_size": 8, "chunk_size": 8}
    elif kind.startswith("lfm2"):
        sizes |= {"layer_types": ["conv", "full_attention"]}
        sizes |= {"num_experts": 3, "moe_intermediate_size": 8, "num_dense_layers": 1}
        sizes |= {"block_auto_adjust_ff_dim": False}
    else:
        sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 24}
        sizes |= {"linear_key_head_dim": 6, "linear_value_head_dim": 5, "num_experts": 3}
        sizes |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
        rotary = {"rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 1]}
        sizes["rope_parameters"] = {"rope_type": "default", **rotary}
    if kind not in ("qwen3_5", "qwen3_5_moe"):
        config = transformers.AutoConfig.for_model(kind, **sizes | changes)
        return _randomised(transformers.AutoModelForCausalLM.from_config, config)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 16, "patch_size": 2, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(
        kind, text_config=sizes, vision_config=vision, **changes
    )
    return _randomised(transformers.AutoModelForImageTextToText.from_config, config)


def _randomised(build, config):
    torch.manual_seed(0)
    model = build(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model
