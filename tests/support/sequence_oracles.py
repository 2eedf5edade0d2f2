"""The sequence layers in PyTorch, on inputs of (N, T, C) and weights as netkiln lays them out."""

import torch
import torch.nn.functional as F
from torch.func import functional_call


def direction(weights, suffix=""):
    if len(weights) == 2:
        weights = weights[0], torch.zeros_like(weights[0][0]), weights[1]
    kernel, bias, recurrent, *rest = weights
    late = F.pad(rest[0], (2 * len(recurrent), 0)) if rest else torch.zeros_like(bias)
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    return {f"{name}_l0{suffix}": x for name, x in zip(names, (kernel.T, recurrent.T, bias, late))}


def recurrent(kind, **settings):
    def run(x, *weights):
        named = direction(weights)
        module = kind(x.shape[-1], named["weight_hh_l0"].shape[1], batch_first=True, **settings)
        return functional_call(module.double(), named, x)[0]

    return run


def bidirectional(kind, merge, last=False):
    def run(x, *weights):
        half = len(weights) // 2
        named = direction(weights[:half]) | direction(weights[half:], "_reverse")
        units = named["weight_hh_l0"].shape[1]
        module = kind(x.shape[-1], units, batch_first=True, bidirectional=True)
        y, state = functional_call(module.double(), named, x)
        final = state[0] if kind is torch.nn.LSTM else state
        return merge(*(final if last else y.chunk(2, -1)))

    return run


def peephole_lstm(x, kernel, bias, recurrent, forget_peephole, input_peephole, output_peephole):
    """With GELU as the activation and tanh as the gates."""
    h = c = x.new_zeros(len(x), len(recurrent))
    outputs = []
    for step in x.unbind(1):
        i, f, g, o = (step @ kernel + h @ recurrent + bias).chunk(4, 1)
        c = (f + forget_peephole * c).tanh() * c + (i + input_peephole * c).tanh() * F.gelu(g)
        h = (o + output_peephole * c).tanh() * F.gelu(c)
        outputs.append(h)
    return torch.stack(outputs, 1)


def reset_before_gru(x, kernel, bias, recurrent):
    h, outputs = x.new_zeros(len(x), len(recurrent)), []
    u_r, u_z, u_n = recurrent.chunk(3, 1)
    for step in x.unbind(1):
        r, z, n = (step @ kernel + bias).chunk(3, 1)
        r, z = (r + h @ u_r).sigmoid(), (z + h @ u_z).sigmoid()
        h = (1 - z) * (n + (r * h) @ u_n).tanh() + z * h
        outputs.append(h)
    return torch.stack(outputs, 1)


def _attention_weights(weights, prefix=""):
    query, query_bias, key, value, value_bias, kernel, bias = weights
    key_bias = torch.ones_like(query_bias)  # any value gives the same result
    return {
        f"{prefix}in_proj_weight": torch.cat([query, key, value], 1).T,
        f"{prefix}in_proj_bias": torch.cat([query_bias, key_bias, value_bias]),
        f"{prefix}out_proj.weight": kernel.T,
        f"{prefix}out_proj.bias": bias,
    }


def _future(x, context):
    return torch.ones(x.shape[1], context.shape[1], dtype=torch.bool).triu(1)


def attention(heads, causal=False, cross=False):
    def run(x, *rest):
        context, weights = (rest[0], rest[1:]) if cross else (x, rest)
        module = torch.nn.MultiheadAttention(x.shape[-1], heads, batch_first=True).double()
        mask = {"attn_mask": _future(x, context) if causal else None}
        return functional_call(module, _attention_weights(weights), (x, context, context), mask)[0]

    return run


def rotary_attention(x, query, key, value, output):
    """Two heads and no biases. A pair of features is a complex number."""

    def heads(kernel):
        return (x @ kernel).unflatten(-1, (2, -1)).transpose(1, 2)

    def turned(y):
        steps, size = y.shape[-2:]
        rates = 10000 ** (-torch.arange(0, size, 2).double() / size)
        z = torch.complex(*y.chunk(2, -1)) * (1j * torch.arange(steps)[:, None] * rates).exp()
        return torch.cat([z.real, z.imag], -1)

    y = F.scaled_dot_product_attention(turned(heads(query)), turned(heads(key)), heads(value))
    return y.transpose(1, 2).flatten(2) @ output


def transformer_block(heads, cross=False):
    """Causal, and PyTorch's decoder layer if it has a second input."""

    def run(*tensors):
        inputs, weights = tensors[: 1 + cross], list(tensors[1 + cross :])
        x, named = inputs[0], {}
        for index, name in enumerate([*["self_attn.", "multihead_attn."][: 1 + cross], None], 1):
            named |= {f"norm{index}.weight": weights.pop(0), f"norm{index}.bias": weights.pop(0)}
            if name:
                named |= _attention_weights([weights.pop(0) for _ in range(7)], name)
        for name in ("linear1", "linear2"):
            named |= {f"{name}.weight": weights.pop(0).T, f"{name}.bias": weights.pop(0)}
        kind = torch.nn.TransformerDecoderLayer if cross else torch.nn.TransformerEncoderLayer
        hidden = len(named["linear1.bias"])
        module = kind(x.shape[-1], heads, hidden, 0, "gelu", batch_first=True, norm_first=True)
        return functional_call(module.double(), named, (*inputs, _future(x, x)))

    return run


def sinusoidal(x):
    steps, size = x.shape[1:]
    angles = torch.arange(steps)[:, None] / 10000 ** (torch.arange(0, size, 2).double() / size)
    return x + torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :size]
