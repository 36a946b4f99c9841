"""Features of every layer under every pooling, from one pass through the network."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ood.device import full_precision, mixed_precision
from ood.errors import UserError, make_unknown_name_error
from ood.models.backbone import Backbone, Images
from ood.models.pooling import POOLINGS


class Features(NamedTuple):
    """`pooled[pooling]` holds an N x D matrix for each layer, and `logits` is N x classes."""

    pooled: dict[str, list[np.ndarray]]
    logits: np.ndarray


@torch.no_grad()
def extract(
    backbone: Backbone,
    images: Images,
    poolings: Sequence[str] = ("gap",),
    attention: nn.ModuleList | None = None,
    mixed: bool = False,
) -> Features:
    """Return the features of every tap under each of `poolings`, and the logits.

    The pooling `delf` requires the `attention` that `train_attention` returns.
    With `mixed`, the network runs in bfloat16 where the hardware has it. Pooling is always in float32.
    """
    for name in poolings:
        if name not in POOLINGS and name != "delf":
            raise make_unknown_name_error("pooling", name, [*POOLINGS, "delf"])
    if "delf" in poolings and attention is None:
        raise UserError("The pooling 'delf' needs an attention: see ood.models.delf.train_attention.")
    device = backbone.mean.device

    def pool_maps(maps: Tensor, layer: int) -> list[Tensor]:
        functions = POOLINGS | ({"delf": attention[layer].to(device)} if attention else {})
        with full_precision(device):
            return [functions[name](maps) for name in poolings]

    def process_batch(x: Tensor) -> list[Any]:
        layers, logits = backbone.tap(x, pool_maps)
        return [*chain(*layers), logits]

    with (mixed_precision if mixed else full_precision)(device):
        *vectors, logits = backbone.collect(images, process_batch)
    pooled = {name: vectors[index :: len(poolings)] for index, name in enumerate(poolings)}
    return Features(pooled, logits)


@torch.no_grad()
def embed(backbone: Backbone, images: Images, mixed: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return the input of the network's linear head (a transformer's class token), and the logits."""

    def process_batch(x: Tensor) -> list[Tensor]:
        last = backbone.model.forward_features(backbone.standardise(x))
        return [backbone.model.forward_head(last, pre_logits=flag) for flag in (True, False)]

    with (mixed_precision if mixed else full_precision)(backbone.mean.device):
        features, logits = backbone.collect(images, process_batch)
    return features, logits
