"""A SwiGLU layer of integer weights as ONNX Runtime's QMoE operator, on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

import moekern as mk


@functools.cache
def _start_thread_pool() -> None:
    """Pools of their own would spin while the next copy of the layer runs."""
    onnxruntime.set_global_thread_pool_sizes(torch.get_num_threads(), 1)


def _interleaved(rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _prepacked(codes: Tensor) -> Tensor:
    """INT4 for `weights_prepacked=1`: tiles of 4 rows by 64 columns, in MMA fragment order."""
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1)
    # Axes: expert, row tile, row, column tile, then a column's bits 5, 4-3, 2-1 and 0.
    tiles = nibbles.view(len(codes), -1, 4, codes.shape[2] // 32, 2, 4, 4, 2)
    pairs = tiles.permute(0, 1, 3, 2, 4, 6, 7, 5).reshape(*codes.shape, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


class QMoE:
    """`precision` is "fp32", "fp16" (its fastest 16-bit path, for INT4) or "int8"."""

    def __init__(self, fc1: mk.Codes, fc2: mk.Codes, top_k: int, precision: str) -> None:
        self.experts, bits = len(fc1.codes), int(fc1.format.removeprefix("int"))
        self.dtype = torch.float16 if precision == "fp16" else torch.float32
        pack = _prepacked if precision == "fp16" else torch.Tensor.contiguous
        self.tensors = {
            "fc1": pack(_interleaved(fc1.codes)).numpy(),
            "fc1_scales": _interleaved(fc1.scales).to(self.dtype).numpy(),
            "fc2": pack(fc2.codes).numpy(),
            "fc2_scales": fc2.scales.to(self.dtype).numpy(),
        }
        modes: dict[str, Any] = {"fp16": {"weights_prepacked": 1}, "int8": {"accuracy_level": 4}}
        node = onnx.helper.make_node(
            "QMoE",
            ["x", "logits", "fc1", "fc1_scales", "", "fc2", "fc2_scales"],
            ["y"],
            domain="com.microsoft",
            k=top_k,
            normalize_routing_weights=1,
            expert_weight_bits=bits,
            block_size=fc1.codes.shape[2] * 8 // bits // fc1.scales.shape[2],
            activation_type="swiglu",
            swiglu_fusion=1,
            activation_alpha=1.0,
            activation_beta=0.0,
            **modes.get(precision, {}),
        )
        self.session = self._start(node, precision)

    def _start(self, node: onnx.NodeProto, precision: str) -> Any:
        type_of = onnx.helper.np_dtype_to_tensor_dtype
        # The weights stay outside the model, whose size is limited to 2 GB.
        outside = [onnx.StringStringEntryProto(key="location", value="memory")]
        weights = [
            onnx.TensorProto(
                name=name,
                dims=a.shape,
                data_type=type_of(a.dtype),
                data_location="EXTERNAL",
                external_data=outside,
            )
            for name, a in self.tensors.items()
        ]
        float_type = type_of(self.tensors["fc1_scales"].dtype)
        x, logits, y = (
            onnx.helper.make_tensor_value_info(n, float_type, [None, None])
            for n in ("x", "logits", "y")
        )
        opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "layer", [x, logits], [y], weights),
            opset_imports=opsets,
            ir_version=10,
        )

        options = onnxruntime.SessionOptions()
        _start_thread_pool()
        options.use_per_session_threads = False
        self.values = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in self.tensors.values()]
        options.add_external_initializers(list(self.tensors), self.values)
        if precision == "fp16":
            options.add_session_config_entry("ep.cpu.qmoe_deferred_scale", "1")
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def bind(self, x: Tensor, weights: Tensor, ids: Tensor) -> Callable[[], Tensor]:
        """The weights of a token must add up to 1."""
        logits = torch.full((len(x), self.experts), -40.0).scatter(1, ids.long(), weights.log())
        inputs = {"x": x.to(self.dtype).numpy(), "logits": logits.to(self.dtype).numpy()}
        return lambda: torch.from_numpy(self.session.run(None, inputs)[0])
