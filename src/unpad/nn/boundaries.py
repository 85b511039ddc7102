"""Three ways to say where packed sequences start in a [batch, length] input, and conversions.

Lengths 3 and 2 in one row are position_ids [[0, 1, 2, 0, 1]], seq_idx [[0, 0, 0, 1, 1]], or
cu_seqlens [0, 3, 5], which counts through the rows. A row's first token always starts a sequence.
"""

import torch
from torch import Tensor

from unpad.errors import OptionError


def to_cu_seqlens(
    batch: int,
    length: int,
    *,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    mask: Tensor | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """int32 [sequences + 1], from any of the forms. Where several are given, they must agree.

    With none, each row is a sequence. `mask` [batch, length] is 0 at padding, where position_ids
    and seq_idx are not read.
    """
    forms = {"position_ids": position_ids, "cu_seqlens": cu_seqlens, "seq_idx": seq_idx}
    if all(form is None for form in forms.values()):
        return torch.arange(batch + 1, dtype=torch.int32, device=device) * length
    for name, form in forms.items():
        if form is not None:
            _require_integers(name, form)
    offsets: Tensor = _offsets(batch, length, position_ids, cu_seqlens, seq_idx, mask)
    return offsets if device is None else to_device(offsets, torch.device(device))


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Non-blocking, so that the host does not wait for the GPU's queued work."""
    return x.to(device, non_blocking=device.type == "cuda")


def to_position_ids(cu_seqlens: Tensor) -> Tensor:
    """int64 [1, tokens]."""
    indices = to_seq_idx(cu_seqlens)
    return torch.arange(indices.shape[1], device=indices.device) - cu_seqlens[indices]


def to_seq_idx(cu_seqlens: Tensor) -> Tensor:
    """int32 [1, tokens]."""
    _require_integers("cu_seqlens", cu_seqlens)
    _require_rising(cu_seqlens)
    return torch.repeat_interleave(cu_seqlens.diff().long()).int()[None]


# An operator, so that torch.compile need not trace checks that depend on values.
@torch.library.custom_op("unpad::offsets", mutates_args=())
def _offsets(
    batch: int,
    length: int,
    position_ids: Tensor | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    # The checks read values, so copy to the host first: the GPU is then synchronised only once.
    forms = cu_seqlens, position_ids, seq_idx, mask
    device = next(form.device for form in forms if form is not None)
    cu_seqlens, position_ids, seq_idx, mask = (x if x is None else x.cpu() for x in forms)
    found = {}
    if cu_seqlens is not None:
        found["cu_seqlens"] = _with_row_starts(cu_seqlens, batch, length)
    for name, form in (("position_ids", position_ids), ("seq_idx", seq_idx)):
        if form is not None:
            found[name] = _from_tokens(name, form, mask, batch, length)
    (first, offsets), *others = found.items()
    for name, other in others:
        if disputed := set(offsets.tolist()) ^ set(other.tolist()):
            raise OptionError(
                f"{first} and {name} disagree on whether token {min(disputed)} starts a sequence"
            )
    return to_device(offsets.int(), device)


@_offsets.register_fake
def _fake_offsets(batch: int, length: int, *forms: Tensor | None) -> Tensor:
    position_ids, cu_seqlens, seq_idx, _ = forms
    first = next(form for form in (cu_seqlens, position_ids, seq_idx) if form is not None)
    return first.new_empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int32)


def _with_row_starts(cu_seqlens: Tensor, batch: int, length: int) -> Tensor:
    _require_rising(cu_seqlens)
    if cu_seqlens[-1] != batch * length:
        raise OptionError(
            f"cu_seqlens ends at {int(cu_seqlens[-1])}, but there are {batch * length} tokens"
        )
    rows = torch.arange(batch, device=cu_seqlens.device) * length
    return torch.cat([cu_seqlens, rows[~torch.isin(rows, cu_seqlens.long())]]).sort().values


def _from_tokens(name: str, form: Tensor, mask: Tensor | None, batch: int, length: int) -> Tensor:
    if form.shape not in ((batch, length), (1, length), (length,)):
        raise OptionError(f"{name} must have shape [{batch}, {length}], not {list(form.shape)}")
    if mask is not None and mask.shape != (batch, length):
        raise OptionError(f"the mask must have shape [{batch}, {length}], not {list(mask.shape)}")
    if batch * length == 0:
        return form.new_zeros(batch + 1)
    tokens = torch.arange(batch * length, device=form.device)
    tokens = tokens if mask is None else tokens[mask.flatten().to(form.device) != 0]
    values = form.long().expand(batch, length).flatten()[tokens]
    follows = (tokens // length).diff(prepend=tokens.new_full((1,), -1)) == 0
    steps = values - values.roll(1)
    if name == "position_ids":
        starts, rule = values == 0, "each must be 0 or one more than the last"
        wrong = (values < 0) | (follows & ~starts & (steps != 1))
    else:
        starts, rule = steps != 0, "it must not fall along a row"
        wrong = follows & (steps < 0)
    if wrong.any():
        row, column = divmod(int(tokens[wrong][0]), length)
        raise OptionError(f"{name}[{row}, {column}] is {int(values[wrong][0])}: {rule}")
    rows = torch.arange(batch + 1, device=form.device) * length
    return torch.cat([rows, tokens[follows & starts]]).sort().values


def _require_integers(name: str, form: Tensor) -> None:
    if not isinstance(form, Tensor) or form.is_floating_point() or form.dtype == torch.bool:
        raise OptionError(f"{name} must be a tensor of integers")


def _require_rising(cu_seqlens: Tensor) -> None:
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2:
        raise OptionError(f"cu_seqlens must have shape [sequences + 1], not {[*cu_seqlens.shape]}")
    if cu_seqlens[0] != 0 or (cu_seqlens[1:] < cu_seqlens[:-1]).any():
        raise OptionError("cu_seqlens must start at 0 and never fall")
