"""The fused loops as Triton kernels. None of them makes the host wait for the device."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from densecl._common.tensors import sum_dtype

from .contract import Term

BLOCK = 2048
WARPS = 8
LOGITS_A_PROGRAM = 4096
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3}


class Quadratic:
    """One launch each way for all tensors: each program looks up its block in a table of addresses."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self._terms = terms  # keeps the addresses valid
        self._device = terms[0].weight.device
        self._dtype = max((term.anchor.dtype for term in terms), key=lambda dtype: dtype.itemsize)
        counts = torch.tensor([triton.cdiv(term.weight.numel(), BLOCK) for term in terms], device="cpu")
        rows = [[*(0 if each is None else each.data_ptr() for each in term), term.weight.numel()] for term in terms]
        for row, term, first in zip(rows, terms, (counts.cumsum(0) - counts).tolist(), strict=True):
            row += [DTYPES[term.weight.dtype], first]
        self._table = self._upload(torch.tensor(rows, device="cpu"))
        self._owners = self._upload(torch.repeat_interleave(counts).int())
        self._targets: tuple[list[int], Tensor] | None = None

    def _upload(self, table: Tensor) -> Tensor:
        if self._device.type == "cpu":  # Triton's interpreter
            return table
        return table.pin_memory().to(self._device, non_blocking=True)

    def value(self) -> Tensor:
        sums = torch.empty(len(self._owners), dtype=self._dtype, device=self._device)
        self._launch(sums, sums, gradient=False)
        return sums.sum()

    def gradient(self, outputs: Sequence[Tensor], add: Sequence[bool], scale: Tensor) -> None:
        targets = [
            number for output, adding in zip(outputs, add, strict=True) for number in (output.data_ptr(), adding)
        ]
        if self._targets is None or self._targets[0] != targets:
            self._targets = targets, self._upload(torch.tensor(targets, device="cpu"))
        self._launch(self._targets[1], scale.to(self._device, non_blocking=True), gradient=True)

    def _launch(self, results: Tensor, scale: Tensor, *, gradient: bool) -> None:
        with torch.cuda.device_of(self._table):
            quadratic_kernel[(len(self._owners),)](
                self._table, self._owners, results, scale, GRADIENT=gradient, BLOCK=BLOCK, num_warps=WARPS
            )


@triton.jit
def quadratic_kernel(
    table: tl.tensor,
    owners: tl.tensor,
    results: tl.tensor,
    scale: tl.tensor,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`results` is a sum for each program or, with GRADIENT, each tensor's output address and whether to add."""
    term = tl.load(owners + tl.program_id(0))
    row = table + 6 * term
    dtype = tl.load(row + 4)
    if dtype == 0:
        _quadratic_block(row, term, results, scale, tl.float32, tl.float32, GRADIENT, BLOCK)
    elif dtype == 1:
        _quadratic_block(row, term, results, scale, tl.float16, tl.float32, GRADIENT, BLOCK)
    elif dtype == 2:
        _quadratic_block(row, term, results, scale, tl.bfloat16, tl.float32, GRADIENT, BLOCK)
    else:
        _quadratic_block(row, term, results, scale, tl.float64, tl.float64, GRADIENT, BLOCK)


@triton.jit
def _quadratic_block(
    row: tl.tensor,
    term: tl.tensor,
    results: tl.tensor,
    scale: tl.tensor,
    WEIGHT: tl.constexpr,
    STATE: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, addresses = (tl.program_id(0) - tl.load(row + 5)) * BLOCK, tl.load(row) | tl.load(row + 1) | tl.load(row + 2)
    if GRADIENT:
        addresses |= tl.load(results + 2 * term)
    if (addresses % 16 == 0) & (start + BLOCK <= tl.load(row + 3)):
        _quadratic_part(row, term, results, scale, start, WEIGHT, STATE, GRADIENT, BLOCK, True)
    else:
        _quadratic_part(row, term, results, scale, start, WEIGHT, STATE, GRADIENT, BLOCK, False)


@triton.jit
def _quadratic_part(
    row: tl.tensor,
    term: tl.tensor,
    results: tl.tensor,
    scale: tl.tensor,
    start: tl.tensor,
    WEIGHT: tl.constexpr,
    STATE: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """A WHOLE block is aligned and needs no mask, so it is read 16 bytes at a time."""
    index = tl.arange(0, BLOCK)
    inside = index < (BLOCK if WHOLE else tl.load(row + 3) - start)
    weight = tl.load(_pointer(row, start, WEIGHT, WHOLE) + index, inside, other=0.0).to(STATE)
    offset = weight - tl.load(_pointer(row + 2, start, STATE, WHOLE) + index, inside, other=0.0)
    pull = offset
    if tl.load(row + 1) != 0:
        pull = offset * tl.load(_pointer(row + 1, start, STATE, WHOLE) + index, inside, other=0.0)
    if GRADIENT:
        output = _pointer(results + 2 * term, start, WEIGHT, WHOLE) + index
        pull = pull * tl.load(scale).to(STATE)
        if tl.load(results + 2 * term + 1) != 0:
            pull += tl.load(output, inside, other=0.0).to(STATE)
        tl.store(output, pull.to(WEIGHT), inside)
    else:
        tl.store(results + tl.program_id(0), tl.sum(pull * offset).to(results.dtype.element_ty))


@triton.jit
def _pointer(address: tl.tensor, start: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(address).to(tl.pointer_type(TYPE)) + start
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


def softmax_divergence(
    student: Tensor,
    teacher: Tensor,
    weights: Tensor | None,
    temperature: float,
    gradient: Tensor | None,
    scale: float | Tensor,
) -> Tensor:
    images, channels, pixels = student.shape
    height = triton.next_power_of_2(channels)
    width = max(1, LOGITS_A_PROGRAM // height)
    sums = student.new_empty(images * triton.cdiv(pixels, width), dtype=sum_dtype(student.dtype))
    output = student if gradient is None else gradient
    with torch.cuda.device_of(student):
        divergence_kernel[(len(sums),)](
            student,
            teacher,
            sums if weights is None else weights,
            output,
            scale if isinstance(scale, Tensor) else sums.new_full((), scale),
            sums,
            channels,
            pixels,
            *student.stride(),
            *teacher.stride(),
            *output.stride(),
            TEMPERATURE=temperature,
            WEIGHTED=weights is not None,
            GRADIENT=gradient is not None,
            HEIGHT=height,
            WIDTH=width,
            num_warps=WARPS,
        )
    return sums.sum()


@triton.jit
def divergence_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    weights: tl.tensor,
    gradient: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    student_image: tl.tensor,
    student_channel: tl.tensor,
    student_pixel: tl.tensor,
    teacher_image: tl.tensor,
    teacher_channel: tl.tensor,
    teacher_pixel: tl.tensor,
    gradient_image: tl.tensor,
    gradient_channel: tl.tensor,
    gradient_pixel: tl.tensor,
    TEMPERATURE: tl.constexpr,
    WEIGHTED: tl.constexpr,
    GRADIENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program holds every channel of WIDTH pixels in registers, so the logits are read once."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(pixels, WIDTH)
    image = program // tiles
    channel = tl.arange(0, HEIGHT).to(tl.int64)[:, None]
    pixel = (program % tiles * WIDTH + tl.arange(0, WIDTH))[None, :]
    real = channel < channels
    inside = real & (pixel < pixels)
    at = student + image * student_image + channel * student_channel + pixel * student_pixel
    ours = _log_softmax(tl.load(at, inside, other=0.0).to(sums.dtype.element_ty) / TEMPERATURE, real)
    at_teacher = teacher + image * teacher_image + channel * teacher_channel + pixel * teacher_pixel
    theirs = _log_softmax(tl.load(at_teacher, inside, other=0.0).to(sums.dtype.element_ty) / TEMPERATURE, real)
    target = tl.exp(theirs)
    values = tl.where(target == 0, 0.0, target * (theirs - tl.where(real, ours, 0.0)))
    slopes = tl.exp(ours) - target
    if WEIGHTED:
        weight = tl.load(weights + image * pixels + pixel, pixel < pixels, other=0.0)
        values, slopes = values * weight, slopes * weight
    tl.store(sums + program, tl.sum(values))
    if GRADIENT:
        output = gradient + image * gradient_image + channel * gradient_channel + pixel * gradient_pixel
        tl.store(output, (slopes * tl.load(scale)).to(gradient.dtype.element_ty), inside)


@triton.jit
def _log_softmax(logits: tl.tensor, real: tl.tensor) -> tl.tensor:
    logits = tl.where(real, logits, float("-inf"))
    shifted = logits - tl.max(logits, 0)[None, :]
    return shifted - tl.log(tl.sum(tl.exp(shifted), 0))[None, :]
