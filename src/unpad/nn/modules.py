"""Mamba and Mamba-2 layers with mamba-ssm's arguments, parameters, initialisation and cache."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from unpad.errors import OptionError, UnsupportedError
from unpad.nn import mixers
from unpad.nn.boundaries import to_cu_seqlens
from unpad.nn.mixers import State


@dataclass
class InferenceParams:
    """Holds each layer's state between calls. mamba-ssm's class of this name works as well."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0  # the caller advances it; at 0, a call starts from zero state
    key_value_memory_dict: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    batch_size_offset: int = 0  # like the next field, only for callers and attention layers
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        """Makes the next call start new sequences. The states stay allocated."""
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


class _Layer(nn.Module):
    """The base of Mamba and Mamba2: sequence boundaries and the inference cache."""

    d_model: int
    layer_idx: int | None
    conv1d: nn.Conv1d
    _scan_shape: tuple[int, ...]

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Continues each row by [batch, length, d_model], and updates the states in place."""
        offsets = self._offsets(hidden_states)
        y = self._run_cached(hidden_states, offsets, conv_state, ssm_state, resume=True)
        return y, conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Zeroed states of the convolution and the scan. Their size does not depend on length."""
        weight = self.conv1d.weight
        return (
            weight.new_zeros(batch_size, weight.shape[0], weight.shape[2], dtype=dtype),
            weight.new_zeros(batch_size, *self._scan_shape, dtype=dtype),
        )

    def _mix(self, x: Tensor, offsets: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        raise NotImplementedError

    def _offsets(self, x: Tensor, **boundaries: Tensor | None) -> Tensor:
        if x.dim() != 3 or x.shape[2] != self.d_model:
            raise OptionError(
                f"the input must have shape [batch, length, {self.d_model}], not {list(x.shape)}"
            )
        return to_cu_seqlens(x.shape[0], x.shape[1], **boundaries, device=x.device)

    def _run(self, x: Tensor, params: Any, **boundaries: Tensor | None) -> Tensor:
        offsets = self._offsets(x, **boundaries)
        if params is None:
            return self._mix(x.flatten(0, 1), offsets, None)[0].view(x.shape)
        if self.layer_idx is None:
            raise OptionError("inference_params needs a layer that was given its layer_idx")
        caches = params.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(len(offsets) - 1, 0)
        conv_state, ssm_state = caches[self.layer_idx]
        return self._run_cached(x, offsets, conv_state, ssm_state, resume=params.seqlen_offset > 0)

    def _run_cached(
        self, x: Tensor, offsets: Tensor, conv_state: Tensor, ssm_state: Tensor, *, resume: bool
    ) -> Tensor:
        sequences, (channels, _, taps) = len(offsets) - 1, self.conv1d.weight.shape
        needed = [sequences, channels, taps], [sequences, *self._scan_shape]
        if (found := (list(conv_state.shape), list(ssm_state.shape))) != needed:
            raise OptionError(f"{sequences} sequences need states of shapes {needed}, not {found}")
        before = State(conv_state, ssm_state.flatten(1, -2)) if resume else State()
        if resume and torch.is_grad_enabled():  # backward reads the states as they were
            before = State(conv_state.clone(), ssm_state.flatten(1, -2).clone())
        y, after = self._mix(x.flatten(0, 1), offsets, before)
        assert after is not None and after.conv is not None and after.scan is not None
        conv_state.copy_(after.conv.detach())
        ssm_state.copy_(after.scan.detach().view(ssm_state.shape))
        return y.view(x.shape)


class Mamba(_Layer):
    """A replacement for `mamba_ssm.Mamba` that takes packed sequences."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,  # ignored
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _require_sizes(d_model=d_model, d_state=d_state, d_conv=d_conv)
        inner = int(expand * d_model)
        rank: Any = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        _require_sizes(dt_rank=rank, d_inner=inner)
        if dt_init not in ("random", "constant"):
            raise OptionError(f"dt_init must be 'random' or 'constant', not {dt_init!r}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.dt_rank, self.layer_idx = inner, rank, layer_idx
        self._scan_shape = (inner, d_state)

        # In mamba-ssm's order, so that one seed draws the same weights.
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **factory)
        self.conv1d = _depthwise(inner, d_conv, conv_bias, factory)
        self.x_proj = nn.Linear(inner, rank + 2 * d_state, False, **factory)
        self.dt_proj = nn.Linear(rank, inner, **factory)
        bound = dt_scale * rank**-0.5
        with torch.no_grad():
            if dt_init == "random":
                self.dt_proj.weight.uniform_(-bound, bound)
            else:
                self.dt_proj.weight.fill_(bound)
            self.dt_proj.bias.copy_(_draw_dt_bias(inner, dt_min, dt_max, dt_init_floor, factory))
        self.dt_proj.bias._no_reinit = True  # type: ignore[attr-defined]
        rates = torch.arange(1, d_state + 1, dtype=torch.float32, device=device)
        self.A_log = _no_decay(rates.log().repeat(inner, 1))
        self.D = _no_decay(torch.ones(inner, device=device))
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)

    def forward(
        self,
        hidden_states: Tensor,
        inference_params: Any = None,
        *,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
    ) -> Tensor:
        """Input and output are [batch, length, d_model]. The cache has a state per sequence."""
        boundaries = {"position_ids": position_ids, "cu_seqlens": cu_seqlens, "seq_idx": seq_idx}
        return self._run(hidden_states, inference_params, **boundaries)

    def _mix(self, x: Tensor, offsets: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        return mixers.mamba(self, x, offsets, state)


class Mamba2(_Layer):
    """A replacement for `mamba_ssm.Mamba2` that takes packed sequences."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,  # ignored: the kernels choose their own
        use_mem_eff_path: bool = True,  # ignored
        layer_idx: int | None = None,
        process_group: object = None,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if process_group is not None:
            raise UnsupportedError("Mamba2 has no tensor parallelism: process_group must be None")
        _require_sizes(d_model=d_model, d_state=d_state, d_conv=d_conv, headdim=headdim)
        inner = int(expand * d_model)
        scanned = inner if d_ssm is None else d_ssm
        _require_sizes(d_inner=inner, d_ssm=scanned, ngroups=ngroups)
        if scanned > inner or scanned % (headdim * ngroups):
            raise OptionError(
                f"d_ssm ({scanned}) must be a multiple of headdim * ngroups ({headdim * ngroups}) "
                f"and at most expand * d_model ({inner})"
            )
        if not 0 < A_init_range[0] <= A_init_range[1]:
            raise OptionError(f"A_init_range must be positive and in order, not {A_init_range}")
        heads = scanned // headdim
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.d_ssm, self.headdim, self.nheads = inner, scanned, headdim, heads
        self.ngroups, self.dt_limit, self.chunk_size = ngroups, dt_limit, chunk_size
        self.rmsnorm, self.norm_before_gate = rmsnorm, norm_before_gate
        self.D_has_hdim, self.layer_idx = D_has_hdim, layer_idx
        self._scan_shape = (heads, headdim, d_state)

        # In mamba-ssm's order, so that one seed draws the same weights.
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * (inner + ngroups * d_state) + heads, bias, **factory)
        self.conv1d = _depthwise(scanned + 2 * ngroups * d_state, d_conv, conv_bias, factory)
        if conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -conv_init, conv_init)
        self.dt_bias = _no_decay(_draw_dt_bias(heads, dt_min, dt_max, dt_init_floor, factory))
        rates = torch.empty(heads, dtype=torch.float32, device=device).uniform_(*A_init_range)
        self.A_log = _no_decay(rates.log().to(dtype=dtype))
        self.D = _no_decay(torch.ones(scanned if D_has_hdim else heads, device=device))
        if rmsnorm:
            self.norm = _NormWeight(scanned, factory)
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
        *,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Input and output are [batch, length, d_model], or with `seqlen` [tokens, d_model]."""
        boundaries = {"position_ids": position_ids, "cu_seqlens": cu_seqlens, "seq_idx": seq_idx}
        if seqlen is None:
            return self._run(u, inference_params, **boundaries)
        if seqlen < 1 or u.shape[0] % seqlen:
            raise OptionError(f"seqlen ({seqlen}) must divide the input's {u.shape[0]} rows")
        return self._run(
            torch.unflatten(u, 0, (-1, seqlen)), inference_params, **boundaries
        ).flatten(0, 1)

    def _mix(self, x: Tensor, offsets: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        options = mixers.Mamba2Options(
            width=self.d_ssm,
            groups=self.ngroups,
            dt_limits=self.dt_limit,
            eps=self.norm.eps if self.rmsnorm else None,
            norm_before_gate=self.norm_before_gate,
            mlp_width=self.d_inner - self.d_ssm,
        )
        return mixers.mamba2(self, options, x, offsets, state)


class _NormWeight(nn.Module):
    """Only holds `norm.weight`: the norm runs fused with its gate."""

    def __init__(self, width: int, factory: dict[str, Any]) -> None:
        super().__init__()
        self.eps = 1e-5
        self.weight = nn.Parameter(torch.ones(width, **factory))


def _depthwise(channels: int, taps: int, bias: bool, factory: dict[str, Any]) -> nn.Conv1d:
    return nn.Conv1d(
        channels, channels, taps, padding=taps - 1, groups=channels, bias=bias, **factory
    )


def _draw_dt_bias(
    count: int, low: float, high: float, floor: float, factory: dict[str, Any]
) -> Tensor:
    """Biases whose softplus is log-uniform between low and high."""
    if not 0 < low <= high:
        raise OptionError(f"dt_min ({low}) must be positive and at most dt_max ({high})")
    logs = torch.rand(count, **factory) * (math.log(high) - math.log(low)) + math.log(low)
    steps = logs.exp().clamp(min=floor)
    return steps + (-(-steps).expm1()).log()


def _no_decay(values: Tensor) -> nn.Parameter:
    """With the mark that mamba-ssm's training code reads to skip weight decay."""
    parameter = nn.Parameter(values)
    parameter._no_weight_decay = True  # type: ignore[attr-defined]
    return parameter


def _require_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise OptionError(f"{name} must be a positive whole number, not {size!r}")
