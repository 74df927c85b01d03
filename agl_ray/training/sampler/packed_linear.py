"""Linear layers for decoding on a CPU, where a pass has only a few dozen rows."""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 64


class PackedLinear(nn.Module):
    """Holds its weight in the layout of oneDNN's kernel. A plain layer rearranges it again in every pass."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _TYPICAL_ROWS)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


def pack_linear_layers(model: nn.Module) -> None:
    """Does nothing where torch has no oneDNN, or oneDNN lacks the model's precision."""
    if not torch.backends.mkldnn.is_available():
        return
    if next(model.parameters()).dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                setattr(parent, name, PackedLinear(layer))
    for parameter in model.parameters():  # one that stayed mapped would keep the whole file in memory
        parameter.data = parameter.data.clone()
