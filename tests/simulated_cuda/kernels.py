"""CPU stand-ins for the operators that torch has only for CUDA, or that a CPU runs too slowly in half precision."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # see tensor.py

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward}
STAND_INS = {}


def find(operator):
    """The function that computes an operator on CPU tensors."""
    if operator.overloadpacket in PRODUCTS:
        return partial(_in_fp32, operator)
    return STAND_INS.get(operator.overloadpacket, operator)


def _in_fp32(operator, *args, **kwargs):
    """Tensor cores add up half-precision products in fp32 and round once. So does this."""
    dtype = args[0].dtype
    if dtype not in HALVES or any(isinstance(arg, Tensor) and arg.dtype != dtype for arg in args):
        return operator(*args, **kwargs)
    result = operator(*tree_map_only(Tensor, Tensor.float, args), **kwargs)
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype), result)


def stands_in(function):
    STAND_INS[getattr(aten, function.__name__)] = function
    return function


@stands_in
def _softmax(x, dim, half_to_float):
    return (x.float() if half_to_float else x).softmax(dim)


@stands_in
def _softmax_backward_data(gradient, output, dim, input_dtype):
    return aten._softmax_backward_data(gradient, output, dim, output.dtype).to(input_dtype)


@stands_in
def _log_softmax(x, dim, half_to_float):
    return (x.float() if half_to_float else x).log_softmax(dim)


@stands_in
def _log_softmax_backward_data(gradient, output, dim, input_dtype):
    return aten._log_softmax_backward_data(gradient, output, dim, output.dtype).to(input_dtype)


# Fused attention. Like the real kernel it keeps no weights, and its backward pass draws the dropout mask again.


@stands_in
def _scaled_dot_product_efficient_attention(q, k, v, bias, _, dropout=0.0, is_causal=False, *, scale=None):
    seed = torch.randint(2**62, ()) if dropout else torch.tensor(0)
    weights, kept, _ = _attention_weights(q, k, bias, dropout, is_causal, scale, seed)
    out = ((weights * kept) @ v.float()).to(q.dtype)
    # The real kernel's result is [N, L, heads, D] in memory, so joining the heads is free.
    return out.transpose(1, 2).contiguous().transpose(1, 2), torch.empty(0), seed, torch.tensor(0)


@stands_in
def _scaled_dot_product_efficient_attention_backward(
    gradient, q, k, v, bias, out, _, seed, offset, dropout, wanted, is_causal=False, *, scale=None
):
    weights, kept, scale = _attention_weights(q, k, bias, dropout, is_causal, scale, seed)
    gradient = gradient.float()
    of_weights = gradient @ v.float().mT * kept
    of_logits = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_inputs = scale * of_logits @ k.float(), scale * of_logits.mT @ q.float(), (weights * kept).mT @ gradient
    laid_out = [each.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2) for each in of_inputs]
    return *laid_out, of_logits.to(q.dtype) if wanted[3] else None


def _attention_weights(q, k, bias, dropout, is_causal, scale, seed):
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    logits = scale * q.float() @ k.float().mT + (0 if bias is None else bias)
    if is_causal:
        logits = logits.where(torch.ones(logits.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    draws = torch.rand(logits.shape, generator=torch.Generator().manual_seed(int(seed))) if dropout else 1
    return logits.softmax(-1).nan_to_num(), (draws >= dropout) / (1 - dropout), scale


# The pieces of synchronised batch norm. Their formulas are those of torch's ATen/native/cuda/Normalization.cuh.


@stands_in
def batch_norm_stats(x, eps):
    variance, mean = torch.var_mean(x.float(), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


@stands_in
def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@stands_in
def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    y = (x - _by_channel(mean, x)) * _by_channel(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


@stands_in
def batch_norm_backward_reduce(dy, x, mean, invstd, weight, for_input, for_weight, for_bias):
    sum_dy = dy.float().sum(_all_but_channels(x))
    sum_dy_xmu = (dy * (x - _by_channel(mean, x))).sum(_all_but_channels(x))
    sums = (sum_dy, sum_dy_xmu) if for_input else (None, None)
    return *sums, sum_dy_xmu * invstd if for_weight else None, sum_dy.clone() if for_bias else None


@stands_in
def batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, counts):
    if counts.dtype != torch.int32:
        raise RuntimeError(f"expected scalar type Int but found {counts.dtype}")
    slope = _by_channel(invstd**2 * sum_dy_xmu / counts.sum(), x)
    dx = dy - _by_channel(sum_dy / counts.sum(), x) - (x - _by_channel(mean, x)) * slope
    return (dx * _by_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _all_but_channels(x):
    return [0, *range(2, x.ndim)]


def _by_channel(values, x):
    return values.view(-1, *[1] * (x.ndim - 2))
