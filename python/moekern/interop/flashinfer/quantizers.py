"""FlashInfer's FP4 and MXFP8 quantizers. A row's bits never depend on the batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core import ScaleLayout
from ...quantization import encode
from .checks import FLOATS, checked, refuse, refuse_serial_launch, require_backend
from .enums import SfLayout, layout_from_flags, scale_layout
from .interleave import laid_out, padded_shape
from .modes import E4M3, GROUP_SIZES

_BACKENDS = ("auto", "cuda")


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | float | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    nvfp4_4over6: Any = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantize to NVFP4 or MXFP4.

    Parameters
    ----------
    input : Tensor
        `[..., K]`. If it is column-major, its columns are quantized and the results transposed.
    global_scale : Tensor or float, optional
        For NVFP4, one factor that the input is multiplied by, often `2688 / max(abs(input))`.
    sf_vec_size, sf_use_ue8m0
        16 and False for NVFP4, or 32 and True for MXFP4.
    is_sf_swizzled_layout, is_sf_8x4_layout : bool
        The order of the scales: 128x4, 8x4 or linear.
    is_global_scale_inversed : bool
        Divide by `global_scale`.
    enable_pdl : bool, optional
        False is refused on a GPU.
    backend, nvfp4_4over6
        Refused, except for "auto" or "cuda", and None.
    batch_invariant : bool
        The result always is.

    Returns
    -------
    codes : Tensor
        uint8 `[..., K / 2]`.
    scales : Tensor
        uint8 `[rows, K / sf_vec_size]`, both padded to whole tiles if swizzled.
    """
    require_backend(backend, *_BACKENDS)
    refuse(nvfp4_4over6=nvfp4_4over6)
    if (sf_vec_size, sf_use_ue8m0) not in ((16, False), (32, True)):
        raise ValueError(
            "sf_vec_size and sf_use_ue8m0 must be 16 and False, or 32 and True, "
            f"got {sf_vec_size} and {sf_use_ue8m0}"
        )
    layout = layout_from_flags(is_sf_swizzled_layout, is_sf_8x4_layout)
    by_columns = checked("input", input, FLOATS).ndim > 1 and input.stride(-2) == 1 != input.stride(
        -1
    )
    input = input.mT if by_columns else input
    if sf_use_ue8m0:
        refuse(
            "cannot be used with MXFP4",
            global_scale=global_scale,
            is_global_scale_inversed=is_global_scale_inversed,
        )
        codes, scales = _quantize(input, "mxfp4", layout, enable_pdl, scale_rule="round_up")
    else:
        factor = _scalar("global_scale", 1.0 if global_scale is None else global_scale, input)
        factor = factor if is_global_scale_inversed else factor.reciprocal()
        codes, scales = _quantize(input, "nvfp4", layout, enable_pdl, global_scale=factor)
    return (codes.mT, scales.mT) if by_columns else (codes, scales)


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | float,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    out_scale: Tensor | float | None = None,
    nvfp4_4over6: Any = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, ...]:
    """Quantize to NVFP4.

    Parameters
    ----------
    a, a_global_sf
        `input` and `global_scale` of `fp4_quantize`.
    sfLayout : SfLayout
    per_token_activation : bool
        Call `nvfp4_quantize_per_token_cute_dsl`, with `a_global_sf` as its `global_scale_inv`.
    out_scale : Tensor or float, optional
        For that call.
    sf_vec_size : int
        Only 16.
    enable_pdl, backend, nvfp4_4over6, batch_invariant
        As for `fp4_quantize`.
    do_shuffle, expanded_idx_to_permuted_idx
        Refused.

    Returns
    -------
    tuple[Tensor, ...]
        The codes and the scales, and per token also each row's factor.
    """
    require_backend(backend, *_BACKENDS)
    refuse(do_shuffle=do_shuffle, expanded_idx_to_permuted_idx=expanded_idx_to_permuted_idx)
    refuse("must be 16 for NVFP4", sf_vec_size=sf_vec_size != 16)
    if per_token_activation:
        return nvfp4_quantize_per_token_cute_dsl(
            a, a_global_sf, sfLayout, enable_pdl, out_scale, nvfp4_4over6
        )
    refuse("needs per_token_activation", out_scale=out_scale)
    return fp4_quantize(
        a, a_global_sf, enable_pdl=enable_pdl, nvfp4_4over6=nvfp4_4over6, **_flags(sfLayout)
    )


def nvfp4_quantize_per_token_cute_dsl(
    input: Tensor,
    global_scale_inv: Tensor | float,
    sf_layout: SfLayout | int = SfLayout.layout_128x4,
    enable_pdl: bool | None = None,
    out_scale: Tensor | float | None = None,
    nvfp4_4over6: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize to NVFP4 with a factor for each row. A value is code * scale * factor.

    Parameters
    ----------
    input : Tensor
        `[T, K]`.
    global_scale_inv : Tensor or float
        A row's factor is its largest magnitude times this, which is usually `1 / 2688`.
    sf_layout : SfLayout or int
    out_scale : Tensor or float, optional
        Multiplies the factors that are returned.
    enable_pdl, nvfp4_4over6
        As for `fp4_quantize`.

    Returns
    -------
    codes : Tensor
    scales : Tensor
        Both as from `fp4_quantize`.
    factors : Tensor
        float32 `[T]`.
    """
    refuse(nvfp4_4over6=nvfp4_4over6)
    rows, layout = (
        _rows(checked("input", input, FLOATS, ("T", "K")), 16, enable_pdl),
        scale_layout(sf_layout),
    )
    factors = rows.abs().amax(1).float() * _scalar("global_scale_inv", global_scale_inv, rows)
    # Each row is a matrix of its own, to take any factor. That of a row of zeros must not divide.
    encoded = encode(rows[:, None], "nvfp4", global_scale=factors.clamp(min=2.0**-126))
    scales = encoded.scales[:, 0].view(torch.uint8)
    scales = laid_out(scales, layout).view(padded_shape(len(rows), scales.shape[1], layout))
    if out_scale is not None:
        factors = factors * _scalar("out_scale", out_scale, rows)
    return encoded.codes[:, 0], scales, factors


def mxfp4_quantize(
    a: Tensor,
    backend: str = "auto",
    enable_pdl: bool | None = None,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantize to MXFP4, with scales rounded up so that nothing clips.

    Parameters
    ----------
    a : Tensor
        `[..., K]`.
    sfLayout : SfLayout
    backend, enable_pdl, batch_invariant
        As for `fp4_quantize`.

    Returns
    -------
    codes : Tensor
    scales : Tensor
        Both as from `fp4_quantize`.
    """
    return fp4_quantize(
        a, None, 32, True, enable_pdl=enable_pdl, backend=backend, **_flags(sfLayout)
    )


def mxfp8_quantize(
    input: Tensor,
    is_sf_swizzled_layout: bool = True,
    alignment: int = 32,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    sf_swizzle_layout: SfLayout | None = None,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantize to MXFP8, with scales rounded up so that nothing clips.

    Parameters
    ----------
    input : Tensor
        `[..., K]`.
    is_sf_swizzled_layout : bool
        Whether the scales are in the 128x4 layout, or linear.
    alignment : int
        Rows are padded with zeros to a multiple of it, itself one of 32.
    sf_swizzle_layout : SfLayout, optional
        In place of `is_sf_swizzled_layout`.
    enable_pdl, backend, batch_invariant
        As for `fp4_quantize`.

    Returns
    -------
    codes : Tensor
        e4m3 `[..., padded K]`.
    scales : Tensor
        uint8, flat.
    """
    require_backend(backend, *_BACKENDS)
    if alignment < 32 or alignment % 32:
        raise ValueError(f"alignment must be a positive multiple of 32, got {alignment}")
    if sf_swizzle_layout is None:
        layout = layout_from_flags(is_sf_swizzled_layout)
    else:
        layout = scale_layout(sf_swizzle_layout)
    if padding := -checked("input", input, FLOATS).shape[-1] % alignment:
        input = pad(input, (0, padding))
    codes, scales = _quantize(input, "mxfp8", layout, enable_pdl, scale_rule="round_up")
    return codes.view(E4M3), scales.flatten()


def _flags(layout: Any) -> dict[str, Any]:
    return {
        "is_sf_swizzled_layout": scale_layout(layout) != ScaleLayout.LINEAR,
        "is_sf_8x4_layout": scale_layout(layout) == ScaleLayout.SWIZZLED_8x4,
    }


def _scalar(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    """As float32 `[1]` beside `like`."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must be one number, got {list(value.shape)}")
    if isinstance(value, Tensor) and value.device == like.device:
        return value.float().reshape(1)
    return like.new_full((1,), float(value), dtype=torch.float32)


def _rows(input: Tensor, group: int, enable_pdl: bool | None) -> Tensor:
    refuse_serial_launch("enable_pdl", enable_pdl, input)
    if input.ndim < 2 or input.shape[-1] % group:
        raise ValueError(
            f"input must be [..., rows, K] with K a multiple of {group}, got {list(input.shape)}"
        )
    return input.flatten(0, -2)


def _quantize(
    input: Tensor, format: str, layout: ScaleLayout, enable_pdl: bool | None, **options: Any
) -> tuple[Tensor, Tensor]:
    group = GROUP_SIZES[format]
    rows = _rows(input, group, enable_pdl)
    encoded = encode(rows, format, scale_layout=layout, **options)
    shape = padded_shape(len(rows), rows.shape[1] // group, layout)
    return encoded.codes.unflatten(0, input.shape[:-1]), encoded.scales.view(torch.uint8).view(
        shape
    )
