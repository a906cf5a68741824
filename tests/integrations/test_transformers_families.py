"""Every family of the installed transformers that builds tiny, patched and stock.

Run as a script, this rewrites the manual's table of families.
"""

import copy
import functools
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers

import opdock
from opdock.integrations import report
from opdock.integrations.transformers import patch
from support.tiny_families import CAUSAL, IMAGE_TOKEN, build, quietly

pytestmark = pytest.mark.xdist_group("transformers families")
PAGE = Path(__file__).parents[2] / "docs" / "reference" / "families.md"
IDS = torch.randint(3, 90, (2, 9), generator=torch.Generator().manual_seed(0))
KINDS = {
    "norm": {"llm.rms_norm", "llm.gated_rms_norm", "llm.fused_add_rms_norm", "llm.qk_norm_rope"},
    "gated MLP": {"llm.swiglu", "llm.geglu", "llm.gated_mlp"},
    "rope": {"llm.rope", "llm.llama4_rope", "llm.qk_norm_rope"},
    "experts": {"moe.experts"},
    "loss": {"llm.fused_linear_cross_entropy"},
    "embedding": {"llm.embedding"},
    "router": {"moe.topk_softmax"},
    "residual add": {"llm.fused_add_rms_norm"},
}


def _pixels(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _sections(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": list(sections), **others}}


_GRID = {"pixel_values": _pixels(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
_SQUARE = {"pixel_values": _pixels(1, 3, 8, 8)}
_TILES = {"aspect_ratio_ids": torch.tensor([[1]]), "aspect_ratio_mask": torch.tensor([[[1, 0, 0, 0]]])}
_POSITIONS = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
_DEEP = {"vision_config": {"deepstack_visual_indexes": [0]}}
_GEMMA4_VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16, "patch_size": 2}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
# All that Liger patches: the class, what its tiny config needs, an image, and how many tokens stand for that.
VISION = {
    "gemma3": ("Gemma3", {}, _SQUARE, 4),
    "gemma4": (
        "Gemma4",
        {"vision_config": _GEMMA4_VISION | {"pooling_kernel_size": 2, "position_embedding_size": 8}},
        {"pixel_values": _pixels(1, 16, 12), "image_position_ids": _POSITIONS},
        4,
    ),
    "glm4v": ("Glm4v", {"text_config": _sections(2, 3, 3)}, _GRID, 4),
    "glm4v_moe": ("Glm4vMoe", {"text_config": _sections(2, 1, 1, partial_rotary_factor=0.5)}, _GRID, 4),
    "internvl": ("InternVL", {"vision_config": {"image_size": [8, 8], "patch_size": [2, 2]}}, _SQUARE, 4),
    "llama4": ("Llama4", {"vision_config": {"vision_output_dim": 32, "intermediate_size": 128}}, _SQUARE, 4),
    "llava": ("Llava", {}, _SQUARE, 16),
    "mllama": (
        "Mllama",
        {
            "text_config": {"cross_attention_layers": [1]},
            "vision_config": {"intermediate_layers_indices": [0], "vision_output_dim": 64},
        },
        {"pixel_values": _pixels(1, 1, 4, 3, 8, 8), **_TILES},
        1,
    ),
    "muse_glimmer": ("MuseGlimmer", {"out_hidden_size": 128}, _GRID, 4),
    "paligemma": ("PaliGemma", {}, _SQUARE, 16),
    "pixtral": (
        "Llava",
        {
            "vision_config": _PIXTRAL | {"num_attention_heads": 2, "image_size": 8, "patch_size": 2},
            "vision_feature_select_strategy": "full",
        },
        _SQUARE | {"image_sizes": torch.tensor([[8, 8]])},
        16,
    ),
    "qwen2_vl": ("Qwen2VL", {"text_config": _sections(2, 3, 3)}, _GRID, 4),
    "qwen2_5_vl": ("Qwen2_5_VL", {"text_config": _sections(2, 3, 3)}, _GRID, 4),
    "qwen3_vl": ("Qwen3VL", _DEEP, _GRID, 4),
    "qwen3_vl_moe": ("Qwen3VLMoe", _DEEP, _GRID, 4),
    "qwen3_5": ("Qwen3_5", {}, _GRID, 4),
    "qwen3_5_moe": ("Qwen3_5Moe", {}, _GRID, 4),
    "smolvlm": ("SmolVLM", {}, {"pixel_values": _pixels(1, 1, 3, 8, 8)}, 4),
}


class Outcome(NamedTuple):
    stock: tuple = ()
    patched: tuple = ()
    kinds: tuple = ()  # of the ops that ran
    fallbacks: tuple = ()
    why_unbuilt: str = ""


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    with opdock.record() as calls:
        output = model(**inputs, use_cache=False)
    logits = output.logits.detach()
    output.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return (output.loss.detach(), logits, gradients), {call.op for call in calls}


def compare(model, inputs, stock):
    with quietly():
        patch(model)
        with mock.patch.object(report, "warn_once") as log, opdock.use("reference"):  # it runs every fusion
            patched, ops = step(model, inputs)
    kinds = tuple(kind for kind, members in KINDS.items() if ops & members)
    return Outcome(stock, patched, kinds, tuple(call.args[1] for call in log.call_args_list))


@functools.cache
def causal(family):
    inputs = {"input_ids": IDS, "labels": IDS.masked_fill(IDS % 5 == 0, -100)}
    try:
        with quietly():
            stock, _ = step(model := build(CAUSAL[family]), inputs)
    except Exception as error:
        return Outcome(why_unbuilt=f"{type(error).__name__}: {error}"[:100])
    return compare(model, inputs, stock)


@functools.cache
def with_an_image(family):
    name, extras, image, tokens = VISION[family]
    if not hasattr(transformers, f"{name}ForConditionalGeneration"):
        return Outcome(why_unbuilt="this release lacks it")
    ids = torch.cat([IDS[:1, :3], torch.full((1, tokens), IMAGE_TOKEN), IDS[1:]], 1)
    is_image = ids == IMAGE_TOKEN
    inputs = {"input_ids": ids, "labels": ids.masked_fill(is_image, -100), **image}
    if "image_grid_thw" in image or family in ("gemma3", "gemma4", "paligemma"):
        inputs["token_type_ids" if name in ("Gemma3", "PaliGemma") else "mm_token_type_ids"] = is_image.long()
    with quietly():
        stock, _ = step(model := build(f"{name}ForConditionalGeneration", **copy.deepcopy(extras)), inputs)
    return compare(model, inputs, stock)


def assert_as_stock(outcome):
    if outcome.why_unbuilt:
        pytest.skip(f"the stock model does not train tiny: {outcome.why_unbuilt}")
    assert outcome.stock[0].isfinite()
    torch.testing.assert_close(outcome.patched, outcome.stock, rtol=1e-4, atol=1e-5)
    assert all("tables need a gradient" in line for line in outcome.fallbacks), outcome.fallbacks  # as in Qwen4


@pytest.mark.parametrize("family", CAUSAL)
def test_a_causal_familys_loss_logits_and_gradients_are_stocks(family):
    assert_as_stock(causal(family))


@pytest.mark.parametrize("family", VISION)
def test_so_are_a_vision_language_familys_and_its_language_model_is_covered(family):
    assert_as_stock(outcome := with_an_image(family))
    assert {"norm", "rope", "loss"} <= {*outcome.kinds} and {"gated MLP", "experts"} & {*outcome.kinds}


def test_most_families_run_the_ops():
    pytest.importorskip("transformers", minversion="5.27")  # an older one has fewer families
    kinds = [causal(family).kinds for family in CAUSAL]
    counts = Counter(kind for each in kinds for kind in each) + Counter(any=sum(map(bool, kinds)))
    assert counts >= Counter({"any": 110, "norm": 90, "gated MLP": 70, "rope": 80, "experts": 42, "loss": 100})


def table(outcomes):
    groups = defaultdict(list)
    for family, outcome in sorted(outcomes.items()):
        if not outcome.why_unbuilt:
            groups[tuple(kind for kind in outcome.kinds if kind not in ("embedding", "router", "residual add"))].append(
                family
            )
    ranked = sorted(groups.items(), key=lambda group: (-len(group[0]), -len(group[1]), group[0]))
    rows = [f"| {', '.join(kinds) or 'none of these'} | {', '.join(families)} |" for kinds, families in ranked]
    return "\n".join(["| on opdock's ops | `model_type` |", "|---|---|", *rows])


def page():
    outcomes = {family: causal(family) for family in CAUSAL}
    counts = Counter(kind for outcome in outcomes.values() for kind in outcome.kinds)
    unbuilt = sorted(family for family, outcome in outcomes.items() if outcome.why_unbuilt)
    return f"""\
# transformers' families

What [`patch`](../guides/transformers.md) runs on opdock's ops in transformers {transformers.__version__}.

`make docs` writes this page from a test. Each family is built tiny, with its scales and epsilons away from their
defaults, and its loss, logits and gradients must equal stock's in fp32 on a CPU. A kind is listed if one of its ops
ran. Another config may have more or fewer kinds, and a family that is not listed is recognised in the same way.

## Causal language models

| families | {" | ".join(KINDS)} |
|---|{"---|" * len(KINDS)}
| {len(outcomes) - len(unbuilt)} | {" | ".join(str(counts[kind]) for kind in KINDS)} |

{table(outcomes)}

The test cannot build these: {", ".join(unbuilt)}.

## Vision-language models

Each is given an image. A kind counts whether it ran in the language model or in the vision tower.

{table({family: with_an_image(family) for family in VISION})}
"""


def test_the_manuals_table_is_current():
    stored = PAGE.read_text(encoding="utf-8")
    if f"transformers {transformers.__version__}." not in stored:
        pytest.skip("the page is for another release of transformers")
    assert stored == page(), "run `make docs`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
