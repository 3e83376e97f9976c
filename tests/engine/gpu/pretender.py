import torch
from torch import nn

from tests.optim.cases import SHAPES, make_params


class Pretender(nn.Parameter):
    """Claims to be on a CUDA card, wherever it is. So the CPU never reads its gradients' norm."""

    is_cuda, is_cpu = True, False


def pretenders(dtype=torch.float32, shapes=SHAPES, target=None):
    return [Pretender(param.detach()) for param in make_params(target, dtype, shapes)]


def ways(optimizer):
    return {choice.sweep.__name__ for choice in optimizer.backends().values()}
