"""The hard cases of fused_linear_distillation and of graph attention, on the Ascend kernels."""

import pytest
import torch

import opdock
from ops import test_graph_attention as attention
from ops.test_distillation import (  # noqa: F401
    test_a_class_that_one_rules_out,
    test_a_nan_in_the_teacher_reaches_the_loss_and_the_gradient,
    test_a_scaled_fp16_loss_keeps_its_small_gradients,
    test_an_ignored_row_may_hold_anything,
    test_classes_that_both_rule_out_change_nothing,
    test_heads_that_nearly_agree,
)
from plugins.ascend import helpers
from support.backends import Backend

pytestmark = pytest.mark.thorough(only="both_rule_out|scaled_fp16|nan_in_the_teacher|test_attention")


@pytest.fixture
def backend(simulator):
    helpers.become_ascend(simulator)
    opdock.set_default("ascend/triton", strict=True)
    with helpers.only_what_ascend_runs_well(simulator):
        yield Backend("ascend", "npu")


@pytest.mark.parametrize("op", ["gat_attention", "dot_attention"])
@pytest.mark.parametrize(
    ("case", "arguments"),
    [
        (attention.test_every_option_at_once, ()),
        (attention.test_heads_of_any_width, (1, 1)),
        (attention.test_heads_of_any_width, (2, 130)),
        (attention.test_half_types_mix_with_fp32, (torch.bfloat16, ())),
        (attention.test_half_types_mix_with_fp32, (torch.float16, (2,))),
        (attention.test_a_nan_or_infinity_stays_in_its_head, (torch.nan,)),
        (attention.test_a_nan_or_infinity_stays_in_its_head, (torch.inf,)),
        (attention.test_a_node_without_edges_spoils_nothing, ()),
        (attention.test_a_dropout_of_one_gives_zeros, ()),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_attention(backend, op, case, arguments):
    case(backend, op, *arguments)


def test_attention_with_extreme_scores(backend):
    attention.test_extreme_scores(backend)
    attention.test_backward_finds_the_same_huge_scores_as_forward(backend, "dot_attention")
