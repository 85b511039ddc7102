"""Each op over pages and slots in plain torch, for CPUs. kernels/ has the same ops for GPUs."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from unpad.backends.torch import reference
from unpad.backends.torch.pools import Pages
from unpad.backends.torch.steps import RowSet, Step
from unpad.backends.torch.weights import Norm, Projection
from unpad.graph import Rows, ops
from unpad.ragged import NOWHERE, PAGE_TOKENS, first_page_seen, pages_for

# Copies of a whole context are mapped afresh at each step, and their page faults outweigh the work.
_GATHERED_FLOATS = 1 << 17


class ReferenceKernels:
    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        y = reference.norm(norm.op, x.float(), None, None) * norm.weight
        return (y if norm.bias is None else y + norm.bias).to(x.dtype)

    def activate(self, function: ops.Function, gate: Tensor, x: Tensor | None = None) -> Tensor:
        y = reference.FUNCTIONS[function](gate)
        return y if x is None else y * x

    def project(self, p: Projection, x: Tensor, residual: Tensor | None, reuse: bool) -> Tensor:
        """With `reuse`, the result may take the residual's place."""
        x = self.norm(x, p.norm) if p.norm else x
        if reuse and residual is not None and p.bias is None and not p.op.function:
            return residual.addmm_(x, p.matrix.T)
        y = functional.linear(x, p.matrix, p.bias)
        if p.op.function:
            y = self.activate(p.op.function, *y.chunk(1 + p.op.gated, 1))
        return y if residual is None else y.add_(residual)

    def logits(self, x: Tensor, matrix: Tensor) -> Tensor:
        """In float32."""
        return functional.linear(x, matrix).float()

    def copy_pages(self, block: Tensor, copies: Tensor) -> None:
        for source, target in copies.view(-1, 2).tolist():
            block[:, target] = block[:, source]

    def write_cache(
        self, step: Step, pages: Pages, keys: Tensor, values: Tensor, angles: Tensor | None
    ) -> None:
        heads, _, _, size = pages.keys.shape
        rows, table = step.rows[Rows.TOKENS], step.tables[pages.group]
        keys = keys if angles is None else reference.rope(keys.float(), angles, size)
        page = table.pages[table.offsets[rows.sequences] + rows.positions // PAGE_TOKENS]
        real = page != NOWHERE
        for pool, x in ((pages.keys, keys), (pages.values, values)):
            by_head = x[real].unflatten(1, (heads, size)).transpose(0, 1)
            pool[:, page[real], rows.positions[real] % PAGE_TOKENS] = by_head.to(pool.dtype)

    def attend(
        self,
        step: Step,
        rows: RowSet,
        pages: Pages,
        scale: float,
        slopes: Tensor | None,
        queries: Tensor,
        angles: Tensor | None,
        full: bool = False,
    ) -> Tensor:
        heads, _, _, size = pages.keys.shape
        table, result = step.tables[pages.group], torch.zeros_like(queries)
        queries = queries.float()
        queries = queries if angles is None else reference.rope(queries, angles, size)
        part_pages = max(_GATHERED_FLOATS // (heads * PAGE_TOKENS * size), 1)
        runs = [(row, 1) for row in rows.singles.tolist()] + rows.tiles.view(-1, 2).tolist()
        for row, count in runs:
            positions = rows.positions[row : row + count]
            first = first_page_seen(int(positions[0]), pages.window)
            length, start = int(positions[-1]) + 1, int(table.offsets[rows.sequences[row]])
            if full:
                last_row = step.offsets[rows.sequences[row] + 1] - 1
                length = int(step.rows[Rows.TOKENS].positions[last_row]) + 1
            if table.pages[start + first] == NOWHERE:
                continue
            held = table.pages[start + first : start + pages_for(length)]
            if step.unbucketed and not pages.window:
                held = table.pages[start : start + pages_for(step.context)]
            elif step.static:
                # Like a captured graph of library calls, this reads all of its bucket.
                wanted = pages_for(min(step.context, pages.window or step.context))
                held = torch.cat([held, held[:1].expand(max(wanted - len(held), 0))])
            parts = held.split(part_pages)
            keys = torch.arange(len(held) * PAGE_TOKENS, device=held.device) + first * PAGE_TOKENS
            ahead = keys - positions[:, None]
            q = queries[row : row + count].unflatten(1, (heads, -1, size)).permute(1, 2, 0, 3)
            q = q.flatten(1, 2)
            scores = torch.cat([q @ _gather(pages.keys, part).mT for part in parts], -1)
            scores = scores.view(-1, *ahead.shape) * scale
            scores = scores if slopes is None else scores - slopes[:, None, None] * ahead.abs()
            unseen = (ahead > 0) | (ahead <= -pages.window) if pages.window else ahead > 0
            unseen = keys >= length if full else unseen
            weights = scores.masked_fill_(unseen, -torch.inf).softmax(-1)
            shares = weights.view(heads, q.shape[1], -1).split(part_pages * PAGE_TOKENS, -1)
            mixed, written = q.new_zeros(q.shape), length - first * PAGE_TOKENS
            for part, share in zip(parts, shares, strict=True):
                values = _gather(pages.values, part)
                values[:, max(written, 0) :] = 0  # it could hold NaN
                mixed.baddbmm_(share, values)
                written -= values.shape[1]
            result[row : row + count] = mixed.view(-1, count, size).transpose(0, 1).flatten(1)
        return result

    def convolve(
        self, step: Step, slots: Tensor, taps: Tensor, bias: Tensor | None, x: Tensor
    ) -> Tensor:
        """`taps` is [taps, columns]."""
        result = torch.zeros_like(x)
        for rows, state, target in _sequences(step, slots):
            inputs = torch.cat([state, x[rows].float()])
            y = (inputs.unfold(0, len(taps), 1) * taps.T).sum(-1)
            result[rows] = functional.silu(y if bias is None else y + bias)
            target.copy_(inputs[len(inputs) - len(state) :])
        return result

    def scan(
        self,
        step: Step,
        slots: Tensor,
        op: ops.SelectiveScan | ops.Mamba2Scan,
        rates: Tensor,
        skip: Tensor,
        dt_bias: Tensor | None,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
    ) -> Tensor:
        """Mamba's scan is Mamba-2's with heads of one column and a rate for each of the state's."""
        heads, size = dt.shape[1], slots.shape[-1]
        d = functional.softplus(dt.float() if dt_bias is None else dt + dt_bias)
        d = d.clamp(*op.dt_limits) if isinstance(op, ops.Mamba2Scan) else d
        groups = b.shape[1] // size
        inputs = x.float().view(len(x), groups, heads // groups, -1)
        d, rates = d.view(len(x), groups, -1, 1, 1), rates.view(groups, heads // groups, 1, -1)
        b, c = (part.float().view(len(x), groups, 1, 1, size) for part in (b, c))
        result = inputs * skip.view(groups, -1, 1)
        for rows, state, target in _sequences(step, slots):
            state = state.view(*inputs.shape[1:], size)
            for row in range(rows.start, rows.stop):
                state = torch.exp(d[row] * rates) * state + d[row] * inputs[row, ..., None] * b[row]
                result[row] += (state * c[row]).sum(-1)
            target.copy_(state.view_as(target))
        return result.flatten(1).to(x.dtype)

    def gated_delta_rule(
        self,
        step: Step,
        slots: Tensor,
        op: ops.GatedDeltaRule,
        rates: Tensor,
        dt_bias: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        a: Tensor,
        b: Tensor,
    ) -> Tensor:
        heads, key_size, _ = op.state.shape
        key_heads, head = k.shape[1] // key_size, torch.arange(heads)
        key_head = head % key_heads if op.tiled else head // (heads // key_heads)
        q, k = (x.float().unflatten(1, (-1, 1, key_size))[:, key_head] for x in (q, k))
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        values = v.float().unflatten(1, (heads, 1, -1))
        decay = torch.exp(rates * functional.softplus(a + dt_bias))[..., None, None]
        share, result = b.float().sigmoid()[..., None, None], torch.zeros_like(values)
        for rows, state, target in _sequences(step, slots):
            for row in range(rows.start, rows.stop):
                state = state * decay[row]
                state += k[row].mT * ((values[row] - k[row] @ state) * share[row])
                result[row] = q[row] @ state
            target.copy_(state)
        return result.flatten(1).mul_(key_size**-0.5).to(v.dtype)

    def route(self, op: ops.Route, scale: Tensor | None, scores: Tensor) -> Tensor:
        return reference.route(op, scores, scale)

    def experts(
        self, function: ops.Function, gate_up: Tensor, down: Tensor, x: Tensor, routes: Tensor
    ) -> Tensor:
        ids, shares = routes.chunk(2, 1)
        result = torch.zeros_like(x, dtype=torch.float32)
        for expert in ids.unique().long().tolist():
            rows, ranks = torch.where(ids == expert)
            gate, up = functional.linear(x[rows], gate_up[expert]).chunk(2, 1)
            y = functional.linear(self.activate(function, gate, up), down[expert])
            result.index_add_(0, rows, y * shares[rows, ranks, None])
        return result.to(x.dtype)


def _gather(pool: Tensor, held: Tensor) -> Tensor:
    return pool.index_select(1, held).flatten(1, 2).float()


def _sequences(step: Step, slots: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The rows, the starting state and the target slot of each sequence that is not filler."""
    spans = pairwise(step.offsets.tolist())
    for span, source, target in zip(
        spans, step.sources.tolist(), step.targets.tolist(), strict=True
    ):
        if target != NOWHERE:
            state = torch.zeros_like(slots[0]) if source == NOWHERE else slots[source]
            yield slice(*span), state, slots[target]
