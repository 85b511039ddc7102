"""Running an op or a module packed and one sequence at a time, and comparing what comes out."""

from itertools import accumulate

import torch


def offsets_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def with_gradients(outputs, leaves):
    """The outputs, then each leaf's gradient under a fixed random weighting of the outputs."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in outputs)
    grads = torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)
    return [*(y.detach() for y in outputs), *grads]


def assert_near(found, expected, tolerance=1e-4, floor=1e-7):
    """Each tensor is within the tolerance, relative to the largest expected element."""
    for place, (mine, theirs) in enumerate(zip(found, expected, strict=True)):
        assert mine.shape == theirs.shape, place
        if mine.numel():
            error, size = (mine.double() - theirs.double()).abs().max(), theirs.abs().max()
            assert error <= tolerance * size + floor, f"tensor {place} is off by {error} of {size}"


def tiny_mamba(kind, **changes):
    """transformers' Mamba or Mamba-2, with weights large enough for the scan to matter."""
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 6}
    if kind == "mamba2":
        sizes |= {"num_heads": 4, "head_dim": 8, "n_groups": 2, "chunk_size": 8}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, "time_step_max": 1.0, **changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model
