"""The losses, LoRA, embedding and the two other rotary ops in fp64, written apart from their references."""

import torch
import torch.nn.functional as F

from opdock.runtime.schema.spec import CATALOGUE


def cross_entropy(
    logits,
    target,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
    z_loss=0.0,
    class_weight=None,
):
    z, target = logits if softcap is None else softcap * (logits / softcap).tanh(), target.long()
    classes, kept = z.shape[1], target != ignore_index
    weights, below = z.new_ones(classes) if class_weight is None else class_weight, z - z.detach().amax(1, True)
    chosen = F.one_hot(target * kept, classes) * kept[:, None] * weights
    wanted = (1 - label_smoothing) * chosen + label_smoothing / classes * weights * kept[:, None]
    entropy = -(wanted * (below - below.exp().sum(1, True).log())).sum(1)
    squares = z_loss * z.logsumexp(1).square() * kept
    if reduction == "mean" and kept.any():
        return (entropy.sum() / chosen.sum() + squares.sum() / kept.sum(),)
    return (entropy + squares if reduction == "none" else (entropy + squares).sum(),)


def fused_linear_cross_entropy(x, weight, target, bias=None, logit_scale=1.0, **options):
    logits = torch.einsum("nh,vh->nv", x, weight) + (0 if bias is None else bias)
    return cross_entropy(logit_scale * logits, target, **options)


def fused_linear_log_probs(
    x, weight, target, bias=None, temperature=1.0, logit_scale=1.0, softcap=None, ignore_index=-100
):
    z = logit_scale * (torch.einsum("nh,vh->nv", x, weight) + (0 if bias is None else bias))
    log_p = ((z if softcap is None else softcap * (z / softcap).tanh()) / temperature).log_softmax(1)
    kept, entropy = target != ignore_index, -(log_p.exp() * log_p.nan_to_num(torch.nan, neginf=0)).sum(1)
    chosen = -F.nll_loss(log_p, target.long(), reduction="none", ignore_index=ignore_index)
    return chosen, entropy * kept, (log_p.argmax(1) == target) & kept


def tvd(p, q, labels=None, reduction="batchmean", ignore_index=-100):
    kept = torch.ones(len(p), dtype=torch.bool) if labels is None else labels != ignore_index
    each = F.l1_loss(p, q, reduction="none") * kept[:, None] / 2
    divisor = {"sum": 1, "batchmean": int(kept.sum()), "mean": int(kept.sum()) * p.shape[1]}.get(reduction)
    return (each if divisor is None else each.sum() / (divisor or 1),)


def fused_linear_distillation(x, weight, teacher_x, teacher_weight, labels=None, bias=None, teacher_bias=None, **given):
    def softmax(x, weight, bias, who):
        z = (torch.einsum("nh,vh->nv", x, weight) + (0 if bias is None else bias)) * given.get(f"{who}logit_scale", 1)
        cap = given.get(f"{who}softcap")
        return ((z if cap is None else cap * (z / cap).tanh()) / given.get("temperature", 1)).softmax(1)

    q, p = softmax(x, weight, bias, ""), softmax(teacher_x, teacher_weight, teacher_bias, "teacher_")
    beta, reduction, entropy = given.get("beta", 0.5), given.get("reduction", "mean"), torch.special.entr
    terms = entropy(beta * p + (1 - beta) * q) - beta * entropy(p) - (1 - beta) * entropy(q)
    kept = torch.ones(len(x)) if labels is None else labels != given.get("ignore_index", -100)
    each = {0: p * (p / q).log(), 1: q * (q / p).log()}.get(beta, terms).sum(1) * kept
    return (each if reduction == "none" else each.sum() / (max(int(kept.sum()), 1) if reduction == "mean" else 1),)


def multi_linear(x, scale=1.0, cast_adapters=False, **layers):
    weights = [layers[name] for name in ("weight1", "weight2", "weight3") if layers.get(name) is not None]
    if layers.get("lora_a1") is not None:
        weights = [w + scale * layers[f"lora_b{i}"] @ layers[f"lora_a{i}"] for i, w in enumerate(weights, 1)]
    biases = [0 if layers.get(name) is None else layers[name] for name in ("bias1", "bias2", "bias3")]
    outs = [torch.einsum("...i,oi->...o", x, weight) + bias for weight, bias in zip(weights, biases, strict=False)]
    return tuple(outs)


def lora_linear(x, weight, lora_a, lora_b, bias=None, adapter_x=None, scale=1.0):
    change = torch.einsum("...i,oi->...o", x if adapter_x is None else adapter_x, scale * lora_b @ lora_a)
    return (torch.einsum("...i,oi->...o", x, weight) + change + (0 if bias is None else bias),)


def embedding(indices, weight, padding_idx=None):
    return (F.embedding(indices.long(), weight, padding_idx),)


def llama4_rope(q, k, freqs_cis):
    turn = freqs_cis.to(torch.complex128) if freqs_cis.is_complex() else torch.complex(*freqs_cis.unbind(-1))
    turned = (torch.complex(x[..., 0::2], x[..., 1::2]) * turn.unsqueeze(-2) for x in (q, k))
    return tuple(torch.view_as_real(x).flatten(-2) for x in turned)


def qwen2vl_mrope(q, k, cos, sin, mrope_section):
    tables = [table for table, size in enumerate(mrope_section) for _ in range(size)]

    def product(x, start):
        columns = [torch.complex(cos[t, ..., i], sin[t, ..., i]) for i, t in enumerate(tables, start)]
        return torch.complex(*x.chunk(2, -1)) * torch.stack(columns, -1)[:, None]

    return tuple(torch.cat([product(x, 0).real, product(x, cos.shape[-1] - len(tables)).imag], -1) for x in (q, k))


ORACLES = {op: oracle for op in CATALOGUE if (oracle := globals().get(op.removeprefix("llm.")))}
