"""Stand-ins for the engines' compiled helpers. None waits for the GPU, or is compiled again for another size."""

import torch
import triton
import triton.language as tl

_IDS, _ITEMS = 4096, 1024  # that a program takes at a time
_FP8_MOST = 448.0


@triton.jit
def _groups_of(IDS, MAP, start, count, shift, STEP: tl.constexpr):
    slots = start + tl.arange(0, STEP)
    ids = tl.load(IDS + slots, slots < count, 0)
    if MAP is not None:
        ids = tl.load(MAP + ids)
    return slots, tl.where(slots < count, ids + shift, -1)


@triton.jit(do_not_specialize=["count", "shift"])
def _count(IDS, MAP, COUNTS, count, shift, STEP: tl.constexpr):
    group, found, start = tl.program_id(0), tl.zeros((STEP,), tl.int32), 0
    while start < count:
        found += (_groups_of(IDS, MAP, start, count, shift, STEP)[1] == group).to(tl.int32)
        start += STEP
    tl.store(COUNTS + group, tl.sum(found))


@triton.jit(do_not_specialize=["count", "shift", "height"])
def _place(IDS, MAP, COUNTS, ORDER, EXPERTS, TOTAL, count, shift, height, GROUPS: tl.constexpr, STEP: tl.constexpr):
    group, groups = tl.program_id(0), tl.arange(0, GROUPS)
    padded = (tl.load(COUNTS + groups, groups < tl.num_programs(0), 0) + height - 1) // height * height
    first, end = tl.sum(tl.where(groups < group, padded, 0)), tl.sum(tl.where(groups <= group, padded, 0))
    if group == 0:
        tl.store(TOTAL, tl.sum(padded))
    place, start = first, 0
    while start < count:
        slots, own = _groups_of(IDS, MAP, start, count, shift, STEP)
        is_own = (own == group).to(tl.int32)
        tl.store(ORDER + place + tl.cumsum(is_own) - 1, slots, is_own == 1)
        blocks = first // height + slots
        tl.store(EXPERTS + blocks, group - shift, blocks < end // height)
        place += tl.sum(is_own)
        start += STEP
    padding = place + tl.arange(0, 256)
    tl.store(ORDER + padding, count, padding < end)


def align(ids, groups, height, order, experts, total, expert_map=None, shift=0):
    """Sorts the slots by expert, each expert's padded to whole blocks. With `shift`, -1 is an expert too."""
    counts, count = torch.empty(groups, dtype=torch.int32, device=ids.device), ids.numel()
    step = _IDS if count > 256 else 256
    _count[groups,](ids, expert_map, counts, count, shift, step, num_warps=8)
    width = triton.next_power_of_2(groups)
    _place[groups,](ids, expert_map, counts, order, experts, total, count, shift, height, width, step, num_warps=8)


@triton.jit(do_not_specialize=["rows"])
def _silu_and_mul(X, Y, rows, WIDTH: tl.constexpr, STEP: tl.constexpr):
    items = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    gates, is_real = X + items // WIDTH * 2 * WIDTH + items % WIDTH, items < rows * WIDTH
    gate, up = tl.load(gates, is_real).to(tl.float32), tl.load(gates + WIDTH, is_real).to(tl.float32)
    tl.store(Y + items, gate / (1 + tl.exp(-gate)) * up, is_real)


def silu_and_mul(x, out, **_):
    _silu_and_mul[triton.cdiv(out.numel(), _ITEMS),](x, out, len(out), out.shape[1], _ITEMS)


@triton.jit(do_not_specialize=["groups"])
def _quantize(X, Q, SCALES, groups, MOST: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr):
    group = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    items, is_real = group[:, None] * SIZE + tl.arange(0, SIZE)[None, :], group < groups
    x = tl.load(X + items, is_real[:, None], 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / MOST
    tl.store(SCALES + group, scale, is_real)
    tl.store(Q + items, (x / scale[:, None]).to(Q.dtype.element_ty), is_real[:, None])


def quantize(x, size, *_, **__):
    """To FP8, with a scale for each `size` numbers of a row."""
    q = torch.empty(x.shape, dtype=torch.float8_e4m3fn, device=x.device)
    scales = torch.empty(len(x), x.shape[1] // size, dtype=torch.float32, device=x.device)
    if x.is_cuda:
        _quantize[triton.cdiv(scales.numel(), 16),](x, q, scales, scales.numel(), _FP8_MOST, size, 16)
    else:  # the interpreter rounds to FP8 wrongly
        groups = x.float().unflatten(1, (-1, size))
        scales.copy_(groups.abs().amax(2).clamp(min=1e-10) / _FP8_MOST)
        q.copy_((groups / scales[..., None]).flatten(1))
    return q, scales


def sum_choices(x, out, *_, **__):
    torch.sum(x, 1, out=out)
