"""Gives an untrained model weights on which a wrong answer shows."""

import torch
from torch import nn


@torch.no_grad()
def randomize(model: nn.Module) -> nn.Module:
    """Changes the model in place, and returns it in eval mode.

    Libraries start tables near zero and normalizations as the identity. Such a model gives nearly
    the same answer to every request, and would hide a mistake in a lookup or in a folded layer.
    """
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.normal_(std=max(parameter.shape[-2:]) ** -0.5 if parameter.dim() > 1 else 0.1)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
        if isinstance(module, nn.Embedding):
            module.weight.normal_(std=0.4)
            if module.padding_idx is not None:
                module.weight[module.padding_idx] = 0
        if isinstance(module, nn.BatchNorm1d):
            module.running_mean.normal_(std=0.1)
            module.running_var.uniform_(0.5, 1.5)
        if isinstance(module, nn.BatchNorm1d | nn.LayerNorm) and module.weight is not None:
            module.weight.uniform_(0.5, 1.5)
    return model.eval()
