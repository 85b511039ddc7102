"""Random calls of each packed op, with definitions in float64 that see one sequence at a time."""

import math
import random
from itertools import pairwise

import torch
from torch.nn import functional

from tests.support.packed import offsets_of, paths_of
from unpad.nn import packed

# On and beside the edges of vectors, chunks and tiles.
LENGTHS = [0, 1, 1, 2, 3, 4, 7, 15, 16, 17, 33, 63, 64, 65, 129]


def columns(tokens, width):
    """A slice of a wider tensor, whose other columns must not be read."""
    wide = torch.full((tokens, width + 3), torch.nan)
    wide[:, 1:-2] = torch.randn(tokens, width)
    return wide[:, 1:-2]


def recur(x, step, rate, b, c, state):
    """rate and state are [channels, size]; b and c are [tokens, channels or 1, size]."""
    outputs = [x[:0]]
    for x_now, step_now, b_now, c_now in zip(x, step, b, c, strict=True):
        state = (step_now[:, None] * rate).exp() * state + (step_now * x_now)[:, None] * b_now
        outputs.append((state * c_now).sum(-1)[None])
    return torch.cat(outputs), state[None]


class Case:
    """Random arguments: `rows` by token, `starts` by sequence and `shared` by none.

    `fixed` settles choices by name; `optional` says whether optional tensors are given.
    """

    floor = 1e-7
    parents = None

    def __init__(self, seed, lengths=None, **fixed):
        self.random, self.fixed = random.Random(seed), fixed
        torch.manual_seed(seed)
        lengths = lengths or self.random.sample(LENGTHS, self.random.randint(2, 5))
        self.offsets, self.tokens, self.sequences = offsets_of(lengths), sum(lengths), len(lengths)
        self.rows, self.starts, self.shared = {}, {}, {}
        self.draw()
        self.tensors = {**self.rows, **self.starts, **self.shared}
        self.leaves = [x.requires_grad_() for x in self.tensors.values() if x is not None]

    def pick(self, name, *choices):
        return self.fixed.get(name, self.random.choice(choices))

    def maybe(self, x):
        return x if self.pick("optional", False, True) else None

    def run(self, **changed):
        return self.packed(offsets=self.offsets, parents=self.parents, **self.tensors | changed)

    @classmethod
    def forest(cls, seed, lengths, parents, **fixed):
        case = cls(seed, lengths, **fixed | {"keep_state": False})
        case.parents, case.starts = torch.tensor(parents), dict.fromkeys(case.starts)
        case.tensors |= case.starts
        case.leaves = [x for x in case.tensors.values() if x is not None]
        return case

    def run_paths(self):
        """Each segment's rows, from a sequence of its ancestors and itself."""
        results = []
        for path, own in paths_of(self.offsets, self.parents):
            cuts = (self.rows, path), (self.starts, None), (self.shared, ...)
            tensors = {
                n: x if x is None else x[at].double() for xs, at in cuts for n, x in xs.items()
            }
            results.append(self.alone(**tensors)[0][len(path) - own :])
        return (torch.cat(results),)

    def run_alone(self):
        if self.parents is not None:
            return self.run_paths()
        results = []
        for sequence, (start, stop) in enumerate(pairwise(self.offsets.tolist())):
            cuts = (self.rows, slice(start, stop)), (self.starts, sequence), (self.shared, ...)
            own = {n: x if x is None else x[at].double() for xs, at in cuts for n, x in xs.items()}
            results.append(self.alone(**own))
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


class Conv(Case):
    def draw(self):
        width, taps = self.pick("width", 1, 5, 16, 37, 530), self.pick("taps", 1, 2, 4, 4, 7)
        self.silu = self.pick("silu", True, False)
        self.rows = {"x": columns(self.tokens, width)}
        self.starts = {"history": self.maybe(torch.randn(self.sequences, width, taps))}
        self.shared = {
            "weight": torch.randn(width, taps),
            "bias": self.maybe(torch.randn(width)),
        }

    def packed(self, x, weight, bias, history, offsets, parents=None):
        options = {"silu": self.silu, "history": history, "parents": parents}
        y = packed.causal_conv(x, weight, bias, offsets, **options)
        if parents is not None:
            return (y,)
        return y, packed.last_inputs(x, offsets, weight.shape[1], history)

    def alone(self, x, weight, bias, history):
        joined = torch.cat([torch.zeros_like(weight) if history is None else history, x.T], 1)
        y = functional.conv1d(joined, weight[:, None], bias, groups=len(weight)).T[1:]
        return functional.silu(y) if self.silu else y, joined[None, :, -weight.shape[1] :]


class SelectiveScan(Case):
    def draw(self):
        width, size = self.pick("width", 1, 5, 16, 37, 140), self.pick("size", 1, 3, 16, 18)
        self.softplus = self.pick("softplus", True, True, False)
        self.rows = {
            "x": columns(self.tokens, width),
            "dt": columns(self.tokens, width) if self.softplus else torch.rand(self.tokens, width),
            "b": columns(self.tokens, size),
            "c": torch.randn(size, self.tokens).T,
            "gate": self.maybe(columns(self.tokens, width)),
        }
        self.starts = {"initial_state": self.maybe(torch.randn(self.sequences, width, size))}
        self.shared = {
            "a": -(2 * torch.randn(width, size) - 1).exp(),
            "skip": self.maybe(torch.randn(width)),
            "dt_bias": self.maybe(torch.rand(width)),
        }

    def packed(self, **tensors):
        if self.parents is not None:
            return (packed.selective_scan(**tensors, softplus=self.softplus),)
        return packed.selective_scan(**tensors, softplus=self.softplus, return_state=True)

    def alone(self, x, dt, a, b, c, skip, gate, dt_bias, initial_state):
        dt = dt if dt_bias is None else dt + dt_bias
        step = functional.softplus(dt) if self.softplus else dt
        start = torch.zeros_like(a) if initial_state is None else initial_state
        y, state = recur(x, step, a, b[:, None], c[:, None], start)
        y = y if skip is None else y + skip * x
        return y if gate is None else y * functional.silu(gate), state


class Mamba2Scan(Case):
    def draw(self):
        self.groups, size = self.pick("groups", 1, 1, 2), self.pick("size", 1, 5, 16, 35)
        heads, head_size = (
            self.groups * self.pick("served", 1, 3, 13),
            self.pick("width", 1, 4, 16, 21),
        )
        head_size = 70 if heads == 1 else head_size
        self.softplus, self.limits = (
            self.pick("softplus", True, True, False),
            self.pick("limits", (0, math.inf), (0.3, 1)),
        )
        self.keep_state, width = self.pick("keep_state", True, False), heads * head_size
        self.rows = {"x": columns(self.tokens, width), "dt": columns(self.tokens, heads)}
        self.rows |= {name: columns(self.tokens, self.groups * size) for name in "bc"}
        self.starts = {"initial_state": self.maybe(torch.randn(self.sequences, width, size))}
        self.shared = {
            "a": -(3 * torch.randn(heads) - 2).exp(),
            "skip": self.maybe(torch.randn(heads)),
            "dt_bias": self.maybe(torch.randn(heads)),
        }

    def packed(self, **tensors):
        options = {"groups": self.groups, "dt_limits": self.limits, "softplus": self.softplus}
        result = packed.mamba2_scan(**tensors, **options, return_state=self.keep_state)
        return result if self.keep_state else (result,)

    def alone(self, x, dt, a, b, c, skip, dt_bias, initial_state):
        width = x.shape[1]
        dt = dt if dt_bias is None else dt + dt_bias
        step = (functional.softplus(dt) if self.softplus else dt).clamp(*self.limits)
        step, a = (part.repeat_interleave(width // len(a), -1) for part in (step, a))
        b, c = (
            part.unflatten(1, (self.groups, -1)).repeat_interleave(width // self.groups, 1)
            for part in (b, c)
        )
        start = x.new_zeros(b.shape[1:]) if initial_state is None else initial_state
        y, state = recur(x, step, a[:, None], b, c, start)
        y = y if skip is None else y + skip.repeat_interleave(width // len(skip)) * x
        return (y, state) if self.keep_state else (y,)


class GatedDeltaRule(Case):
    softplus = True

    def draw(self):
        self.size, key_heads = self.pick("size", 3, 5, 16, 35), self.pick("groups", 1, 2)
        heads, value_size = (
            key_heads * self.pick("served", 1, 2, 3),
            self.pick("width", 1, 4, 16, 21),
        )
        value_size = 70 if heads == 1 else value_size
        self.tiled = self.pick("tiled", True, False)
        self.keep_state = self.pick("keep_state", True, False)
        self.rows = {"v": columns(self.tokens, heads * value_size)}
        self.rows |= {name: columns(self.tokens, key_heads * self.size) for name in "qk"}
        self.rows |= {name: columns(self.tokens, heads) for name in ("dt", "beta")}
        state = torch.randn(self.sequences, heads * self.size, value_size)
        self.starts = {"initial_state": self.maybe(state)}
        self.shared = {
            "a": -(2 * torch.randn(heads) - 3).exp(),
            "dt_bias": self.maybe(torch.randn(heads)),
        }

    def packed(self, **tensors):
        options = {"key_size": self.size, "tiled": self.tiled, "return_state": self.keep_state}
        result = packed.gated_delta_rule(**tensors, **options)
        return result if self.keep_state else (result,)

    def alone(self, q, k, v, dt, a, beta, dt_bias, initial_state):
        q, k = (x.unflatten(1, (-1, self.size)) for x in (q, k))
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        times = len(a) // k.shape[1]
        q, k = (
            x.repeat(1, times, 1) if self.tiled else x.repeat_interleave(times, 1) for x in (q, k)
        )
        decays = (a * functional.softplus(dt if dt_bias is None else dt + dt_bias)).exp()
        state = v.new_zeros(len(a), self.size, v.shape[1] // len(a))
        state = state if initial_state is None else initial_state.view(state.shape)
        outputs = [v[:0]]
        for query, key, value, decay, write in zip(q, k, v, decays, beta.sigmoid(), strict=True):
            state = decay[:, None, None] * state
            error = value.view(len(a), 1, -1) - key[:, None] @ state
            state = state + (write[:, None] * key)[..., None] * error
            outputs.append((query[:, None] @ state).view(1, -1) / math.sqrt(self.size))
        y = torch.cat(outputs)
        return (y, state.flatten(0, 1)[None]) if self.keep_state else (y,)


class GatedNorm(Case):
    def draw(self):
        self.group = self.pick("size", 3, 16, 37)
        width = self.group * self.pick("groups", 1, 3)
        self.rows = {"x": columns(self.tokens, width), "gate": columns(self.tokens, width)}
        self.shared = {"weight": torch.randn(width)}

    def packed(self, offsets, parents=None, **tensors):
        return (packed.gated_norm(**tensors, group=self.group, eps=1e-3),)

    def alone(self, x, gate, weight):
        gated = (x * functional.silu(gate)).unflatten(1, (-1, self.group))
        return (functional.rms_norm(gated, [self.group], eps=1e-3).flatten(1) * weight,)


class Attention(Case):
    dropout = 0.0
    floor = 1e-5  # with one visible key, the gradients of q and k cancel to rounding error

    def draw(self):
        self.size, kv_heads = self.pick("size", 3, 16, 40, 80), self.pick("groups", 1, 2)
        self.heads, self.window = (
            kv_heads * self.pick("served", 1, 3),
            self.pick("window", None, None, 1, 4, 100),
        )
        self.slopes = self.maybe(torch.rand(self.heads))
        self.rows = {"q": columns(self.tokens, self.heads * self.size)}
        self.rows |= {name: columns(self.tokens, kv_heads * self.size) for name in "kv"}
        sinks = 2 * torch.randn(self.heads)
        self.shared = {"sinks": sinks if self.pick("sinks", True, False) else None}

    def packed(self, **tensors):
        options = {"window": self.window, "alibi_slopes": self.slopes, "dropout": self.dropout}
        return (packed.attention(**tensors, head_size=self.size, scale=0.2, **options),)

    def alone(self, q, k, v, sinks):
        distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
        slopes = torch.zeros(self.heads) if self.slopes is None else self.slopes
        hidden = (distance < 0) | (distance >= (self.window or len(q)))
        mask = (-slopes.double()[:, None, None] * distance).masked_fill(hidden, -math.inf)
        q, k, v = (x.unflatten(1, (-1, self.size)).transpose(0, 1) for x in (q, k, v))
        if sinks is not None:  # one more key, whose value is zero
            mask = torch.cat([mask, sinks[:, None, None].expand(-1, q.shape[1], 1)], 2)
            k, v = (functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        y = functional.scaled_dot_product_attention(q, k, v, mask, scale=0.2, enable_gqa=True)
        return (y.transpose(0, 1).flatten(1),)


CASES = [Conv, SelectiveScan, Mamba2Scan, GatedDeltaRule, GatedNorm, Attention]
SEQUENCE_CASES = [kind for kind in CASES if kind is not GatedNorm]
