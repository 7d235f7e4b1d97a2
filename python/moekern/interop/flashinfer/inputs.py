"""FlashInfer's input as the `x` of our ops."""

import math

import torch
from torch import Tensor

from ... import options
from ...quantization import BITS, Codes
from .checks import FLOATS, as_bytes, checked, refuse
from .enums import layout_from_flags
from .interleave import padded_shape
from .modes import E4M3, GROUP_SIZES, Mode


def convert_input(
    mode: Mode, input: Tensor, input_sf: Tensor | None, swizzled: bool, dtype: torch.dtype
) -> Tensor | Codes:
    checked("input", input, mode.input_dtypes, ("T", "H"), f" in {mode.name} mode")
    allowed = [input.dtype] if input.dtype in FLOATS else FLOATS
    if dtype not in allowed:
        raise TypeError(
            f"output_dtype must be {' or '.join(map(str, allowed))} for an input of {input.dtype}, "
            f"got {dtype}"
        )
    format = mode.input_format(input.dtype)
    if format is None:
        refuse(f"cannot be used with {input.dtype} in {mode.name} mode", input_sf=input_sf)
        # e4m3 widens exactly and rounds back to itself, which lets FP8 tensor cores take it.
        return input.to(dtype)

    why = f" for a quantized input in {mode.name} mode"
    input_sf = checked("input_sf", input_sf, (torch.uint8, E4M3, torch.float8_e8m0fnu), why=why)
    layout, columns = layout_from_flags(swizzled), input.shape[1] * 8 // BITS[format]
    shape = padded_shape(len(input), -(-columns // GROUP_SIZES[format]), layout)
    if input_sf.numel() != math.prod(shape):
        raise ValueError(
            f"input_sf must hold {list(shape)} scales with swizzled_input_sf={swizzled}, "
            f"got {list(input_sf.shape)}"
        )
    scales = as_bytes(input_sf).reshape(-1 if swizzled else shape)
    name = options.type_name(dtype)
    return Codes(format, as_bytes(input), scales, scale_layout=layout, dtype=name)
