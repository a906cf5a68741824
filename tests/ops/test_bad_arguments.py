"""Each bad argument gets an error that names the op, the argument, what came and what was expected."""

import re

import numpy as np
import pytest
import torch

import opdock
from support.cases import function_of


def t(*shape, **options):
    return torch.ones(shape, **options)


def i(*values):
    return torch.tensor(values, dtype=torch.int32)


ROUTED = {"indices": i(0, 1, 2, 3), "bins": i(1, 4), "top_k": 2}
SORTED = ROUTED | {"bin_ids": i(0, 1, 1, 1)}
GOOD = {
    "moe.gather": SORTED | {"x": t(2, 3)},
    "moe.padded_gather": SORTED | {"x": t(2, 3), "padded_bins": i(2, 6)},
    "moe.binned_gather": ROUTED | {"x": t(2, 3), "bin_size": 2},
    "moe.scatter": SORTED | {"x": t(4, 3), "weights": t(4)},
    "moe.binned_scatter": ROUTED | {"x": t(2, 2, 3), "weights": None},
    "moe.grouped_mm": {"x": t(4, 3), "weight": t(2, 3, 5), "bins": i(1, 4), "bias": t(2, 5)},
    "moe.experts": {
        "x": t(1, 3),
        "gate_up": t(2, 8, 3),
        "down": t(2, 3, 4),
        "expert_ids": i([0, 1]),
        "weights": t(1, 2),
    },
    "llm.rms_norm": {"x": t(2, 4), "weight": t(4), "eps": 1.0},
    "llm.fused_add_rms_norm": {"x": t(2, 4), "residual": t(2, 4)},
    "llm.gated_rms_norm": {"x": t(2, 4), "gate": t(2, 4), "weight": t(4)},
    "llm.multi_linear": {"x": t(2, 4), "weight1": t(3, 4), "weight2": t(2, 4)}
    | {"lora_a1": t(1, 4), "lora_a2": t(1, 4), "lora_b1": t(3, 1), "lora_b2": t(2, 1)},
    "moe.topk_softmax": {"logits": t(2, 4), "top_k": 2},
    "llm.gated_mlp": {"x": t(2, 4), "gate_weight": t(3, 4), "up_weight": t(3, 4), "down_weight": t(4, 3)},
    "llm.qk_norm_rope": {"q": t(1, 2, 3, 4), "k": t(1, 1, 3, 4), "q_weight": t(4), "k_weight": t(4)}
    | {"cos": t(3, 4), "sin": t(3, 4)},
    "llm.lora_linear": {"x": t(2, 4), "weight": t(3, 4), "lora_a": t(1, 4), "lora_b": t(3, 1)},
    "llm.swiglu": {"gate": t(2, 4), "up": t(2, 4)},
    "llm.geglu": {"gate": t(2, 4), "up": t(2, 4)},
    "llm.rope": {"q": t(2, 3, 5, 8), "k": t(2, 1, 5, 8), "cos": t(5, 8), "sin": t(5, 8), "rotary_dim": 8},
}
BAD = [
    ("llm.multi_linear", {"weight2": t(2, 3)}, ValueError, "`weight2` has shape [2, 3]; expected [out_features, 4]"),
    ("llm.multi_linear", {"bias3": t(2)}, ValueError, "`bias3` is given without `weight3`"),
    ("llm.multi_linear", {"lora_b2": None}, ValueError, "`lora_b2` and `lora_a1` are not given together"),
    ("llm.multi_linear", {"lora_a2": t(2, 4)}, ValueError, "`lora_a2` has shape [2, 4]; expected [1, 4]"),
    ("llm.multi_linear", {"lora_b2": t(3, 1)}, ValueError, "`lora_b2` has shape [3, 1]; expected [2, 1]"),
    ("llm.gated_mlp", {"up_weight": t(2, 4)}, ValueError, "`up_weight` has shape [2, 4]; expected [3, 4]"),
    (
        "llm.gated_mlp",
        {"down_weight": t(3, 4)},
        ValueError,
        "`down_weight` has shape [3, 4]; expected [out_f",
    ),
    ("llm.gated_mlp", {"down_weight": t(4, 3).half()}, TypeError, "`down_weight` has dtype torch.float16"),
    ("moe.topk_softmax", {"top_k": 5}, ValueError, "`top_k` is 5; expected 1 to 4, the number of experts"),
    ("moe.topk_softmax", {"logits": t()}, ValueError, "`logits` has no dimensions"),
    ("llm.qk_norm_rope", {"k_weight": t(2)}, ValueError, "`k_weight` has shape [2]; expected [4]"),
    ("llm.qk_norm_rope", {"cos": t(3, 2), "sin": t(3, 2)}, ValueError, "`cos` has width 2; expected 4, one column"),
    ("llm.qk_norm_rope", {"eps": -1.0}, ValueError, "`eps` is -1.0; expected a finite number"),
    ("llm.lora_linear", {"x": t()}, ValueError, "`x` has shape []; expected [..., in_features]"),
    ("llm.lora_linear", {"weight": t(4, 3)}, ValueError, "`weight` has shape [4, 3]; expected [out_features, 4]"),
    ("llm.lora_linear", {"lora_a": t(1, 4).half()}, TypeError, "`lora_a` has dtype torch.float16; expected x's"),
    ("llm.lora_linear", {"lora_b": t(1, 3)}, ValueError, "`lora_b` has shape [1, 3]; expected [3, 1]"),
    ("llm.lora_linear", {"bias": t(4)}, ValueError, "`bias` has shape [4]; expected [3]"),
    ("llm.lora_linear", {"adapter_x": t(1, 4)}, ValueError, "`adapter_x` has shape [1, 4]; expected [2, 4]"),
    ("llm.lora_linear", {"scale": float("nan")}, ValueError, "`scale` is nan; expected a finite number"),
    ("moe.gather", {"x": t(1, 2, 3)}, ValueError, "`x` has shape [1, 2, 3]; expected [tokens, width]"),
    ("moe.gather", {"x": t(3, 3)}, ValueError, "`indices` has shape [4]; expected [6]"),
    ("moe.gather", {"indices": t(4)}, TypeError, "`indices` has dtype torch.float32; expected int16, int32 or int64"),
    ("moe.gather", {"bin_ids": i(0, 1)}, ValueError, "`bin_ids` has shape [2]; expected [4]"),
    ("moe.gather", {"bins": i()}, ValueError, "`bins` is empty"),
    ("moe.gather", {"top_k": 0}, ValueError, "`top_k` is 0; expected 1 or more"),
    ("moe.padded_gather", {"padded_bins": i(6)}, ValueError, "`padded_bins` has shape [1]; expected [2]"),
    ("moe.padded_gather", {"padded_bins": [2, 6]}, TypeError, "`padded_bins` has type list"),
    ("moe.padded_gather", {"padded_bins": t(2)}, TypeError, "`padded_bins` has dtype torch.float32"),
    ("moe.padded_gather", {"rows": -1}, ValueError, "`rows` is -1"),
    ("moe.binned_gather", {"bin_size": -1}, ValueError, "`bin_size` is -1"),
    ("moe.scatter", {"x": t(5, 3)}, ValueError, "`x` has shape [5, 3]; expected [4, width]"),
    ("moe.scatter", {"weights": t(2, 2)}, ValueError, "`weights` has shape [2, 2]; expected [4]"),
    ("moe.scatter", {"top_k": 3}, ValueError, "`indices` has 4 elements; expected a multiple of `top_k`, 3"),
    ("moe.binned_scatter", {"x": t(3, 2, 3)}, ValueError, "`x` has shape [3, 2, 3]; expected [2, capacity, width]"),
    (
        "moe.grouped_mm",
        {"weight": t(2, 5, 3)},
        ValueError,
        "`weight` has shape [2, 5, 3]; expected [2, 3, out_features]",
    ),
    ("moe.grouped_mm", {"weight": t(2, 3, 5).half()}, TypeError, "`weight` has dtype torch.float16"),
    ("moe.grouped_mm", {"bias": t(5)}, ValueError, "`bias` has shape [5]; expected [2, 5]"),
    ("moe.experts", {"gate_up": t(2, 7, 3)}, ValueError, "`gate_up` has shape [2, 7, 3]; expected [experts, 2 * inner"),
    ("moe.experts", {"down": t(2, 4, 3)}, ValueError, "`down` has shape [2, 4, 3]; expected [2, 3, 4]"),
    ("moe.experts", {"expert_ids": i(0, 1)}, ValueError, "`expert_ids` has shape [2]; expected [1, top_k]"),
    ("moe.experts", {"weights": t(1, 1)}, ValueError, "`weights` has shape [1, 1]; expected [1, 2]"),
    ("moe.experts", {"down_bias": t(2, 4)}, ValueError, "`down_bias` has shape [2, 4]; expected [2, 3]"),
    ("moe.experts", {"activation": "relu"}, ValueError, "`activation` is 'relu'; expected one of 'silu'"),
    ("moe.experts", {"limit": 0.0}, ValueError, "`limit` is 0.0"),
    ("llm.rms_norm", {"x": [1.0]}, TypeError, "`x` has type list; expected a tensor"),
    ("llm.rms_norm", {"x": None}, TypeError, "`x` is None; expected a tensor"),
    ("llm.rms_norm", {"x": np.ones((2, 4))}, TypeError, "`x` has type ndarray"),
    ("llm.rms_norm", {"x": t(2, 4).long()}, TypeError, "`x` has dtype torch.int64; expected float16"),
    ("llm.rms_norm", {"x": t(2, 4).cfloat()}, TypeError, "`x` has dtype torch.complex64"),
    ("llm.rms_norm", {"x": t(2, 4).to_sparse()}, TypeError, "`x` has layout torch.sparse_coo; expected a dense"),
    ("llm.rms_norm", {"x": t()}, ValueError, "`x` has no dimensions"),
    ("llm.rms_norm", {"weight": t(3)}, ValueError, "`weight` has shape [3]; expected [4]"),
    ("llm.rms_norm", {"weight": t(1, 4)}, ValueError, "`weight` has shape [1, 4]; expected [4]"),
    ("llm.rms_norm", {"weight": t(4).int()}, TypeError, "`weight` has dtype torch.int32"),
    ("llm.rms_norm", {"weight": 1e-6}, TypeError, "`weight` has type float; expected a tensor or None"),
    ("llm.rms_norm", {"weight": t(4, device="meta")}, ValueError, "`weight` is on meta; expected cpu"),
    ("llm.rms_norm", {"eps": -1.0}, ValueError, "`eps` is -1.0"),
    ("llm.rms_norm", {"eps": torch.nan}, ValueError, "`eps` is nan"),
    ("llm.rms_norm", {"eps": "1e-6"}, TypeError, "`eps` has type str; expected a number"),
    ("llm.rms_norm", {"eps": True}, TypeError, "`eps` has type bool"),
    ("llm.rms_norm", {"eps": t()}, TypeError, "`eps` has type Tensor"),
    ("llm.rms_norm", {"offset": torch.inf}, ValueError, "`offset` is inf"),
    ("llm.rms_norm", {"casting": "lama"}, ValueError, "`casting` is 'lama'; expected one of 'llama', 'gemma', 'none'"),
    ("llm.rms_norm", {"casting": []}, TypeError, "`casting` has type list"),
    ("llm.fused_add_rms_norm", {"residual": t(1, 4)}, ValueError, "`residual` has shape [1, 4]; expected [2, 4]"),
    ("llm.fused_add_rms_norm", {"residual": t(2, 4).half()}, TypeError, "`residual` has dtype torch.float16"),
    ("llm.gated_rms_norm", {"gate": t(1, 4)}, ValueError, "`gate` has shape [1, 4]; expected [2, 4]"),
    ("llm.gated_rms_norm", {"gate": t(2, 4).half()}, TypeError, "`gate` has dtype torch.float16"),
    ("llm.gated_rms_norm", {"weight": None}, TypeError, "`weight` is None; expected a tensor"),
    ("llm.gated_rms_norm", {"weight": t(2)}, ValueError, "`weight` has shape [2]; expected [4]"),
    ("llm.gated_rms_norm", {"eps": -1.0}, ValueError, "`eps` is -1.0"),
    ("llm.gated_rms_norm", {"activation": "gelu"}, ValueError, "`activation` is 'gelu'; expected one of 'silu'"),
    ("llm.swiglu", {"up": t(2, 1)}, ValueError, "`up` has shape [2, 1]; expected [2, 4]"),
    ("llm.swiglu", {"gate": t(2, 4).bool()}, TypeError, "`gate` has dtype torch.bool"),
    ("llm.geglu", {"up": t(2, 4).double()}, TypeError, "`up` has dtype torch.float64; expected torch.float32"),
    ("llm.geglu", {"gate": t(2, 4, device="meta")}, ValueError, "`up` is on cpu; expected meta"),
    ("llm.rope", {"q": t(3, 5, 8)}, ValueError, "`q` has shape [3, 5, 8]; expected [batch, heads"),
    ("llm.rope", {"k": t(2, 1, 4, 8)}, ValueError, "`k` has shape [2, 1, 4, 8]; expected [2, heads, 5, 8]"),
    ("llm.rope", {"k": t(2, 1, 5, 8).half()}, TypeError, "`k` has dtype torch.float16"),
    ("llm.rope", {"cos": t(6, 8)}, ValueError, "`cos` has shape [6, 8]; expected [5, width]"),
    ("llm.rope", {"cos": t(3, 5, 8)}, ValueError, "`cos` has shape [3, 5, 8]"),
    ("llm.rope", {"cos": t(2, 3, 5, 8)}, ValueError, "`cos` has shape [2, 3, 5, 8]"),
    ("llm.rope", {"sin": t(5, 4)}, ValueError, "`sin` has shape [5, 4]; expected [5, 8]"),
    (
        "llm.rope",
        {"cos": t(5, 4), "sin": t(5, 4), "rotary_dim": None},
        ValueError,
        "`cos` has width 4, which is ambiguous for 8 features; expected one column for each feature (width 8), or",
    ),
    ("llm.rope", {"cos": t(5, 3), "sin": t(5, 3)}, ValueError, "`cos` has width 3, which is ambiguous"),
    (
        "llm.rope",
        {"q": t(2, 3, 5, 7), "k": t(2, 1, 5, 7), "rotary_dim": None},
        ValueError,
        "`q` has the odd head_dim 7",
    ),
    ("llm.rope", {"rotary_dim": 3}, ValueError, "`rotary_dim` is 3; expected an even"),
    ("llm.rope", {"rotary_dim": 10}, ValueError, "`rotary_dim` is 10"),
    ("llm.rope", {"rotary_dim": -2}, ValueError, "`rotary_dim` is -2"),
    ("llm.rope", {"rotary_dim": 8.0}, TypeError, "`rotary_dim` has type float; expected an int or None"),
    ("llm.rope", {"interleaved": 0}, TypeError, "`interleaved` has type int; expected True or False"),
]


@pytest.mark.parametrize(("op", "change", "kind", "message"), BAD, ids=[f"{row[0]} {row[3]}" for row in BAD])
def test_bad_argument(op, change, kind, message):
    function_of(op)(**GOOD[op])  # a cached good call must not let the bad one through
    for attempt in (function_of(op), lambda **arguments: opdock.explain(op, **arguments)):
        with pytest.raises(kind, match=re.escape(f"{op}: {message}")):
            attempt(**GOOD[op] | change)


def test_a_missing_argument_names_the_op():
    with pytest.raises(TypeError, match=r"swiglu\(\) missing 1 required positional argument: 'up'"):
        opdock.ops.llm.swiglu(t(2))


def test_numpy_and_integer_numbers_are_accepted(backend):
    x = torch.tensor([[3.0, 4.0]], device=backend.device)
    for eps in (np.float32(3.5), np.float64(3.5), 3.5) * 2:
        assert opdock.ops.llm.rms_norm(x, x[0], eps, offset=1).tolist() == [pytest.approx([3, 5])]


def test_the_message_survives_compilation(fresh_compiler):
    with pytest.raises(Exception, match=re.escape("llm.swiglu: `up` has shape [3]; expected [2]")):
        torch.compile(opdock.ops.llm.swiglu, fullgraph=True, backend="eager")(t(2), t(3))
