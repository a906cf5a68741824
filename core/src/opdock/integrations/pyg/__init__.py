"""Runs a PyTorch Geometric model's message passing, attention and pooling on opdock's graph ops."""

from typing import Any

import torch
from torch import nn

from opdock.integrations import patching
from opdock.integrations.report import Entry, Report
from opdock.ops.graph import edge_index

__all__ = ["Report", "patch", "unpatch"]

_WHEN = "PyG's own code still runs where it is faster, as on small graphs. OPDOCK_LOG=info says when and why."


def patch(model: nn.Module) -> Report:
    """Change this one model in place, and report what each of its layers and aggregations can run on."""
    patching.check_model("patch", model)
    from torch_geometric.nn import Aggregation, MessagePassing

    from opdock.integrations.pyg import classes

    modules = {path: each for path, each in model.named_modules() if isinstance(each, (MessagePassing, Aggregation))}
    for stock in dict.fromkeys(map(classes.stock_of, modules.values())):
        classes.prepare(stock, _restore)
    for module in modules.values():
        classes.patch_module(module, _restore)

    notes: dict[str, None] = {}
    entries, owned = [], set()
    for path, module in modules.items():
        if id(module) in owned:
            continue
        name, parts = type(module).__name__, classes.with_aggregations(module)
        owned |= set(map(id, parts))
        op, reason = classes.inspect_layer(module) if isinstance(module, MessagePassing) else ("", "")
        ops = op or ", ".join(sorted(set().union(*(classes.ops_of_methods(classes.stock_of(p)) for p in parts))))
        if reason:
            notes[f"{name} gathers its own messages: {reason}."] = None
        elif reason := classes.why_own_forward(module):
            notes[f"{name} runs its own forward: {reason}."] = None
        entries.append(Entry(path, name, ops, "" if ops else "its aggregation calls neither scatter nor softmax"))
    if not entries:
        entries.append(Entry("", type(model).__name__, "", "holds no message passing layer or aggregation"))
    elif _begin_forward not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_begin_forward)
        model.register_forward_hook(_end_forward, always_call=True)
    replaced = tuple(entry for entry in entries if not entry.reason)
    return Report(replaced, tuple(entry for entry in entries if entry.reason), "\n".join([*notes, _WHEN]))


def unpatch(model: nn.Module) -> None:
    """Give every module of `model` its own code back, and free the sorted graphs."""
    patching.check_model("unpatch", model)
    for module in model.modules():
        if getattr(vars(module).get("propagate"), "__func__", None) is getattr(type(module), "propagate", module):
            del module.propagate
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_begin_forward, _end_forward)]:
                del hooks[key]
                module._forward_hooks_always_called.pop(key, None)
    patching.unpatch(model)
    edge_index.forget()


# Pickled models name the functions below.


def _begin_forward(model: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        edge_index.begin_forward()


def _end_forward(model: nn.Module, args: Any, result: Any) -> None:
    if not torch.compiler.is_compiling():
        edge_index.end_forward()


def _restore(stock: Any) -> nn.Module:
    from opdock.integrations.pyg import classes

    classes.prepare(stock, _restore)
    cls: Any = classes.patched_class(stock, _restore)
    return cls.__new__(cls)  # type: ignore[no-any-return]
