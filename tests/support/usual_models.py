"""Models as researchers write them, each with one trait that a framework can trip over."""

import math
from itertools import pairwise

import torch
from torch import nn


def _layers(shape, classes):
    widths = [math.prod(shape), 16, 16, 16]
    hidden = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ELU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, classes))


def vit(shape, classes):
    from torchvision.models import VisionTransformer

    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "mlp_dim": 16}
    model = VisionTransformer(image_size=shape[1], patch_size=4, num_classes=classes, **sizes)
    return nn.Sequential(nn.Conv2d(shape[0], 3, 1), model)


class encoder(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(shape[2], 2, 16, dropout=0, batch_first=True)
        self.out = nn.Linear(shape[1] * shape[2], classes)

    def forward(self, x):
        return self.out(self.layer(x[:, 0]).flatten(1))


class views(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.conv, self.out = (
            nn.Conv2d(shape[0], 4, 1),
            nn.Linear(4 * math.prod(shape[1:]), classes),
        )

    def forward(self, x):
        return self.out(self.conv(x).tanh().view(x.size(0), -1))


class head_first(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.out, self.body = nn.Linear(16, classes), nn.Linear(math.prod(shape), 16)

    def forward(self, x):
        return self.out(self.body(x.flatten(1)).tanh())


class bfloat16(head_first):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.bfloat16()

    def forward(self, x):
        return super().forward(x.bfloat16())


class pair(head_first):
    def forward(self, x):
        return super().forward(x), x


def normed_head(shape, classes):
    model = _layers(shape, classes)
    nn.utils.parametrizations.weight_norm(model[-1])
    return model


def batch_norm_first(shape, classes):
    return _layers(shape, classes).insert(2, nn.BatchNorm1d(16))


def tied(shape, classes):
    model = _layers(shape, classes)
    model[3].weight = model[5].weight
    return model


def masked(shape, classes):
    model = _layers(shape, classes)
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    return model


def lazy(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(16), nn.ELU(), nn.LazyLinear(classes))


def frozen_body(shape, classes):
    model = _layers(shape, classes).requires_grad_(False)
    model[-1].requires_grad_(True)
    return model


def all_convolutions(shape, classes):
    body = (nn.Conv2d(shape[0], 4, 3), nn.ReLU())
    return nn.Sequential(*body, nn.Conv2d(4, classes, shape[1] - 2), nn.Flatten())
