"""CPU linear layers whose weights are packed for oneDNN once, instead of on every call."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tapp_dspy.engine.architectures import ARCHITECTURES, NESTED_ARCHITECTURES
from tapp_dspy.errors import TappError

# oneDNN optimizes the weight layout for this batch size. Other sizes also work.
_BATCH_SIZE_HINT = 64
# The inputs of these layers have outliers that int8 cannot represent.
_UNQUANTIZED = ("down_proj", "lm_head")


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_SIZE_HINT)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return out


class Int8Linear(nn.Module):
    """Quantizes weights per channel and activations per token, so sequences stay independent."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, scale = _quantize_rows(weight)
        self.scale, self.bias = scale.T, bias

    def forward(self, x: Tensor) -> Tensor:
        quantized, scale = _quantize_rows(x.flatten(0, -2))
        out = (torch._int_mm(quantized, self.weight.T) * scale).mul_(self.scale).to(x.dtype)
        return (out if self.bias is None else out + self.bias).view(*x.shape[:-1], -1)


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scale = matrix.abs().amax(-1, keepdim=True).float().clamp_(min=1e-12) / 127
    return (matrix / scale).round_().to(torch.int8), scale


def pack_linear_layers(model: Any, *, int8: bool) -> None:
    """Replace the linear layers of `model` in place, if oneDNN supports them."""
    if not _can_pack(model):
        if int8:
            raise TappError("dtype='int8' needs an x86 CPU and an architecture that is batched.")
        return
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) in (nn.Linear, Conv1D):
                weight = layer.weight.T.contiguous() if type(layer) is Conv1D else layer.weight
                layer_class = Int8Linear if int8 and name not in _UNQUANTIZED else PackedLinear
                setattr(parent, name, layer_class(weight, layer.bias))


def _can_pack(model: Any) -> bool:
    return (
        # Other architectures may read a layer's weight without calling the layer.
        model.config.get_text_config().model_type in {*ARCHITECTURES, *NESTED_ARCHITECTURES, "t5"}
        and model.device.type == "cpu"
        and torch.cpu.get_capabilities().get("avx2", False)
        and torch.backends.mkldnn.is_available()
        and model.dtype != torch.float16
        and (model.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )
