"""Quantized arrays: row-major as checkpoints hold them, and packed as the kernels read them."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from . import _core, frameworks, options
from ._core import ScaleLayout
from .pytree import Pytree
from .signatures import DECODE, DEQUANTIZE, ENCODE, PACK, Array, Arrays, Attributes

BITS = dict(_core.format_bits())


@dataclass(frozen=True, eq=False)
class Codes(Pytree):
    """Quantized values in row-major order, lowest bits first, with their scales.

    Parameters
    ----------
    format : str
        As for `quantize`.
    codes : array
        uint8 `[rows, bytes]`, or `[B, rows, bytes]`; the other arrays then have that axis too.
    scales : array
        `[rows, groups]`, fewer rows for FP8 blocks, or `[bytes]` if swizzled.
    zeros : array, optional
        Shaped like `scales`: uint8 zero points, or floating-point offsets.
    global_scale : array, optional
        A float32 factor for the matrix, or `[rows]` of them.
    columns : int, optional
        The length of a row, if the last byte is not full.
    group_size : int, optional
        By default the one that fits the shape of `scales`.
    scale_layout : ScaleLayout
    dtype : str
        The type that the values stand for, which `fused_moe` gives its result.
    """

    STATIC = ("format", "columns", "group_size", "scale_layout", "dtype")

    format: str
    codes: Array
    scales: Array
    _: KW_ONLY
    zeros: Array | None = None
    global_scale: Array | None = None
    columns: int | None = None
    group_size: int | None = None
    scale_layout: ScaleLayout = ScaleLayout.LINEAR
    dtype: str = "bfloat16"

    def _arguments(self) -> tuple[Arrays, Attributes]:
        arrays: list[Any] = [self.codes, self.scales, self.zeros, self.global_scale]
        if getattr(self.codes, "ndim", None) == 2:
            arrays = [array[None] if hasattr(array, "ndim") else array for array in arrays]
        return arrays, (
            options.text("format", self.format),
            options.size("columns", self.columns),
            options.size("group_size", self.group_size),
            options.integer("scale_layout", self.scale_layout),
        )


@dataclass(frozen=True, eq=False)
class Quantized(Pytree):
    """`[E, N, K]` weights in the layout that the kernels read, the same on every device.

    Make one with `quantize` or `Quantized.from_codes`.

    Attributes
    ----------
    format : str
    rows, columns : int
        N and K.
    codes, scales, zeros, global_scale, scale_bounds : array or None
        In the packed layout, which the page on formats describes.
    """

    STATIC = ("format", "rows", "columns")

    format: str
    rows: int
    columns: int
    codes: Array
    scales: Array
    zeros: Array | None
    global_scale: Array | None
    scale_bounds: Array

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(E, N, K)`."""
        return self.codes.shape[0], self.rows, self.columns

    def __repr__(self) -> str:
        return f"Quantized({self.format!r}, rows={self.rows}, columns={self.columns})"

    @staticmethod
    def from_codes(
        format: str,
        codes: Array,
        scales: Array,
        *,
        group_size: int | None = None,
        zeros: Array | None = None,
        offsets: Array | None = None,
        global_scale: Array | float | None = None,
        columns: int | None = None,
        scale_layout: ScaleLayout = ScaleLayout.LINEAR,
    ) -> "Quantized":
        """Wrap weights that are already quantized, without loss.

        Sub-byte codes are packed here, once. Eight-bit ones are used in place.

        Parameters
        ----------
        format : str
            As for `quantize`.
        codes : array
            uint8 `[E, N, bytes]`, lowest bits first. Integers have `2 ** (bits - 1)` added.
        scales : array
            `[E, N, groups]`. For FP8 also `[E, ceil(N / 128), groups]`, or `[E]`. For integer
            codes, int8 and int16 scales or offsets are factored: see the page on formats.
        group_size : int, optional
            By default the one that fits the shape of `scales`.
        zeros : array, optional
            Shaped like `scales`, uint8 or floating point: a weight is `(code - zero) * scale`.
        offsets : array, optional
            In place of `zeros`: a weight is `code * scale + offset`.
        global_scale : float or array, optional
            Multiplies the weights: `[E]`, or `[E, 2]` for the two halves of the rows.
        columns : int, optional
            K, if the last byte of a row is not full.
        scale_layout : ScaleLayout
            The order of one-byte scales. Swizzled ones are `[E, bytes]`.

        Returns
        -------
        Quantized
        """
        names = ("codes", "scales", "zeros", "offsets")
        framework = frameworks.common(names, (codes, scales, zeros, offsets))
        if zeros is not None and offsets is not None:
            raise ValueError("from_codes: give zeros or offsets, not both")
        if offsets is not None and not (_is_floating(offsets) or _is_factored(offsets)):
            raise TypeError(f"from_codes: offsets must be floating point, got {offsets.dtype}")
        if zeros is not None and (_is_factored(zeros) or _is_factored(scales)):
            raise TypeError(
                "from_codes: zeros must be uint8 or floating point, with floating-point scales, "
                f"got {zeros.dtype} and {scales.dtype}"
            )
        if zeros is not None and _is_floating(zeros) and zeros.shape == scales.shape:
            zeros = -framework.floats(zeros, codes, zeros.shape) * framework.floats(
                scales, codes, scales.shape
            )
        return pack_codes(
            Codes(
                format,
                codes,
                scales,
                zeros=offsets if zeros is None else zeros,
                global_scale=options.per_expert(global_scale, codes),
                columns=columns,
                group_size=group_size,
                scale_layout=scale_layout,
            )
        )


def _is_floating(array: Array) -> bool:
    return "float" in str(array.dtype)


def _is_factored(array: Array) -> bool:
    return options.type_name(array.dtype) in ("int8", "int16")


def _require_experts_axis(op: str, name: str, array: Array) -> None:
    frameworks.of(array, f"{op}: {name}")
    if array.ndim != 3:
        raise ValueError(f"{op}: {name} must be [E, N, K], got {list(array.shape)}")


def pack_codes(source: Codes) -> Quantized:
    _require_experts_axis("from_codes", "codes", source.codes)
    codes, scales, zeros, _, bounds = frameworks.run(PACK, *source._arguments())
    _, rows, row_bytes = source.codes.shape
    return Quantized(
        source.format,
        rows,
        source.columns or row_bytes * 8 // BITS[source.format],
        source.codes if codes is None else codes,
        scales,
        zeros,
        source.global_scale,
        bounds,
    )


def data_of(weights: Array | Quantized) -> Array:
    """The array that tells the weights' framework and device."""
    return weights.codes if isinstance(weights, Quantized) else weights


def weight_arguments(weights: Any) -> tuple[Arrays, Attributes]:
    """Plain or quantized weights as an op takes them."""
    if not isinstance(weights, Quantized):
        return (weights, None, None, None, None), ("", 0, 0)
    arrays = (
        weights.codes,
        weights.scales,
        weights.zeros,
        weights.global_scale,
        weights.scale_bounds,
    )
    return arrays, (weights.format, weights.rows, weights.columns)


def encode(
    x: Array,
    format: str,
    *,
    group_size: int | None = None,
    block_rows: int | None = 1,
    symmetric: bool = True,
    scale_rule: str = "floor",
    scale_layout: ScaleLayout = ScaleLayout.LINEAR,
    global_scale: Array | float | None = None,
    per_token: bool = False,
) -> Codes:
    """Quantize along the last axis, into row-major codes. `dequantize` is the inverse.

    Parameters
    ----------
    x : array
        bfloat16, float16 or float32, `[rows, K]` or `[B, rows, K]`.
    format, group_size, block_rows, symmetric, scale_rule
        As for `quantize`, except that by default no scale is shared between rows.
    scale_layout : ScaleLayout
        The order of one-byte scales. Padding is written as zeros.
    global_scale : float or array, optional
        For NVFP4, the factor that decoding multiplies by. By default `max(abs(x)) / 2688`.
    per_token : bool
        For NVFP4, give each row its own global scale.

    Returns
    -------
    Codes
    """
    frameworks.of(x, "encode: x")
    batched = x[None] if x.ndim == 2 else x
    attributes = (
        options.text("format", format),
        options.size("group_size", group_size),
        options.size("block_rows", block_rows),
        int(symmetric),
        int(per_token),
        options.text("scale_rule", scale_rule),
        options.integer("scale_layout", scale_layout),
    )
    outputs = frameworks.run(
        ENCODE, (batched, options.per_expert(global_scale, batched)), attributes
    )
    codes, scales, zeros, factor = (o if o is None or x.ndim == 3 else o[0, ...] for o in outputs)
    return Codes(
        format,
        codes,
        scales,
        zeros=zeros,
        global_scale=factor,
        columns=x.shape[-1],
        scale_layout=scale_layout,
        dtype=options.type_name(x.dtype),
    )


def quantize(
    w: Array,
    format: str,
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    block_rows: int | None = None,
    scale_rule: str = "floor",
) -> Quantized:
    """Quantize the weights of one projection, on the device that holds them.

    Parameters
    ----------
    w : array
        bfloat16, float16 or float32 `[E, N, K]`.
    format : str
        "int8", "int6", "int5", "int4", "int2", "fp8", "mxfp8", "mxfp6", "mxfp4" or "nvfp4".
    group_size : int, optional
        Weights along K that share a scale: 16, 32, 64, 128, or -1 for the whole row. By default
        the row for int8, 32 for int2, and 128 for other integers and fp8; the rest fix it.
    symmetric : bool
        False gives each group of integers an offset as well.
    block_rows : int, optional
        Rows that share an FP8 scale: 1, 128, or -1 for all. By default 128 with groups of 128.
    scale_rule : str
        For MX formats: "floor", which may clip, or "round_up", which never does.

    Returns
    -------
    Quantized
    """
    _require_experts_axis("quantize", "w", w)
    if not frameworks.of(w).is_compiling():
        frameworks.query("check_quantize", ("w",), (w,), ())
    return pack_codes(
        encode(
            w,
            format,
            group_size=group_size,
            block_rows=block_rows,
            symmetric=symmetric,
            scale_rule=scale_rule,
        )
    )


def dequantize(q: Quantized | Codes) -> Array:
    """Return the values that `q` stands for.

    Parameters
    ----------
    q : Quantized or Codes

    Returns
    -------
    Array
        float32, in the shape of what was quantized.
    """
    if isinstance(q, Quantized):
        return frameworks.run(DEQUANTIZE, *weight_arguments(q))[0]
    if not isinstance(q, Codes):
        raise TypeError(f"dequantize: q must be a Quantized or a Codes, got {type(q).__name__}")
    values: Array = frameworks.run(DECODE, *q._arguments())[0]
    return values[0] if q.codes.ndim == 2 else values
