"""The runtime's one door to torch's private APIs. tests/runtime/test_torch_private.py pins each."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, _compile
from torch._library import autograd as _library_autograd
from torch._library import custom_ops, fake_impl, simple_registry
from torch._library import utils as _library_utils
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.nn.modules import module as _module
from torch.utils import _python_dispatch, _pytree

DispatchMode = _python_dispatch.TorchDispatchMode
assert_async = torch._assert_async
any_autocast = torch._C._is_any_autocast_enabled
deterministic = torch._C._get_deterministic_algorithms
dispatch_modes = torch._C._len_torch_dispatch_stack
dispatch_mode_at = torch._C._get_dispatch_stack_at
function_modes = torch._C._len_torch_function_stack
function_mode_at = torch._C._get_function_stack_at
gelu = torch._C._nn.gelu
jit_tracing = torch._C._is_tracing
outside_dynamo = _compile._disable_dynamo  # unlike torch.compiler.disable, it imports Dynamo only when called
without_any_mode = _python_dispatch._disable_current_modes
without_autocast = torch._C._DisableAutocast
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_transforms = torch._C._DisableFuncTorch

_functorch_active = torch._C._are_functorch_transforms_active
_fx_tracing = getattr(_symbolic_trace, "is_fx_symbolic_tracing", None) or _symbolic_trace.is_fx_tracing
_has_storage = torch._C._has_storage
_FAKE_TAKES_A_LIBRARY = "lib" in inspect.signature(fake_impl.FakeImplHolder.register).parameters
_AFTER_AUTOGRAD = torch._C._after_autograd_keyset
_DEVICE_KEYS = frozenset(getattr(torch._C.DispatchKey, name) for name in ("CPU", "CUDA", "XPU", "PrivateUse1"))
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def transforms_active() -> bool:
    """Whether torch.func or forward-mode AD is on. Both must see aten ops, or they lose batches and tangents."""
    return _functorch_active() or forward_ad._current_level >= 0


def has_device_assertion(device: torch.device) -> bool:
    """Whether `assert_async` has a kernel for this device. A fallback to the CPU would wait for the device."""
    key = torch._C._dispatch_key_for_device(device.type)
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_assert_async.msg", key)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether an autograd.Function's forward is running. Unlike `no_grad`, it turns forward-mode AD off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_global_module_hooks() -> bool:
    """Whether calling any module runs a hook, which code that skips the call would hide."""
    forward = _module._global_forward_hooks or _module._global_forward_pre_hooks
    return len(forward or _module._global_backward_hooks or _module._global_backward_pre_hooks) > 0


def is_compiled(module: torch.nn.Module) -> bool:
    """By `module.compile()`."""
    return module._compiled_call_impl is not None


def may_hook_saved_tensors() -> bool:
    """Whether checkpointing, or a user's hook, may see what autograd saves now. Older releases cannot tell."""
    innermost = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return innermost is None or innermost(True) is not None


def tracing() -> bool:
    """Whether torch.compile, export or make_fx is at work. Unlike a mode, this shows inside a torch.library op."""
    return torch.compiler.is_compiling() or _fx_tracing()


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel that reads the tensor's memory sees its values."""
    return type(tensor) in PLAIN_TYPES and _has_storage(tensor) and not (tensor.is_neg() or tensor.is_meta)


def kernel_can_read(tensors: Iterable[Tensor | None]) -> bool:
    """Whether each `is_plain`, with no mode or transform on. Every backward asks, so it calls nothing in Python."""
    for t in tensors:
        if t is not None and (type(t) not in PLAIN_TYPES or not _has_storage(t) or t.is_neg() or t.is_meta):
            return False
    return not (dispatch_modes() or _functorch_active() or forward_ad._current_level >= 0)


def after_collective(tensor: Tensor | None) -> Tensor | None:
    """The plain result of an asynchronous collective, unless it has a history to lose. Anything else is returned."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor  # it is slow to import

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) and not tensor.requires_grad else tensor


def is_view(tensor: Tensor) -> bool:
    return bool(tensor._is_view())


def name_for_export(named_tuple: Any, name: str) -> None:
    """Let a program that returns this NamedTuple be saved. Saved programs hold the name, so it must never change."""
    _pytree._register_namedtuple(named_tuple, serialized_type_name=name)


def register_pytree(
    kind: type, name: str, leaves: Sequence[str], flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    """Let torch.export take `kind` as an input. Saved programs hold `name` and the leaves' order: never change them."""

    def with_keys(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
        values, context = flatten(value)
        return list(zip(map(_pytree.GetAttrKey, leaves), values, strict=True)), context

    _pytree.register_pytree_node(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)


def outside_inference() -> contextlib.AbstractContextManager[Any]:
    """Tensors made in here can be saved for backward, whatever the caller's mode."""
    inside = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inside else contextlib.nullcontext()


def find_op(library: torch.library.Library, name: str) -> Any:
    """The library's op "name" or "name.overload". torch builds it at the first such request."""
    return _library_utils.lookup_op(f"{library.ns}::{name}")


def register_autograd(
    library: torch.library.Library,
    name: str,
    real: Callable[..., Any],
    backward: Callable[..., Any],
    setup_context: Callable[..., None],
) -> None:
    """`torch.library.register_autograd`, with its kernel built at the first call: that takes a millisecond an op.

    Where that kernel would only hand plain tensors on to the op's `real` one, as in compiled code, this calls it.
    """

    @functools.cache
    def kernel() -> Callable[..., Any]:
        info = _library_autograd.Info(backward, setup_context)
        return _library_autograd.make_autograd_impl(find_op(library, name), info)

    def enter(keyset: Any, *args: Any) -> Any:
        if torch.is_grad_enabled() or (keyset & _AFTER_AUTOGRAD).highestPriorityTypeId() not in _DEVICE_KEYS:
            return kernel()(keyset, *args)
        with torch._C._AutoDispatchBelowAutograd():
            return real(*args)

    library.impl(name, enter, "Autograd", with_keyset=True)


def register_fake(library: torch.library.Library, name: str, fake: Callable[..., Any]) -> None:
    """`torch.library.register_fake`, without its slow search for the caller's source."""
    qualified = f"{library.ns}::{name}"
    if _FAKE_TAKES_A_LIBRARY:
        simple_registry.singleton.find(qualified).fake_impl.register(fake, __file__, lib=library)
    else:
        torch.library.register_fake(qualified, fake, lib=library)


def schemas(function: object) -> list[Any] | None:
    """One for each overload of an op in `torch.ops` or from `torch.library.custom_op`. None for anything else."""
    function = function._opoverload if isinstance(function, custom_ops.CustomOpDef) else function
    if isinstance(function, torch._ops.OpOverloadPacket):
        return list(function._schemas.values())
    return [function._schema] if isinstance(function, torch._ops.OpOverload) else None


def context_class(function: type[torch.autograd.Function]) -> Any:
    """The class of the `ctx` that this Function's forward and backward get."""
    return function._backward_cls


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, whose only work is for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


@contextlib.contextmanager
def without_user_modes() -> Iterator[None]:
    """Hide aten ops from dispatch modes such as a FLOP counter. The compiler's own modes stay."""
    with contextlib.ExitStack() as stack:
        while (mode := _python_dispatch._get_current_dispatch_mode()) and not hasattr(mode, "_mode_key"):
            stack.enter_context(_python_dispatch._pop_mode_temporarily())
        yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while function_modes():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Turn autograd on, even inside a torch.library op, where `enable_grad` alone does nothing."""
    views = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with torch.inference_mode(False), views, torch.enable_grad():
        yield


def wrapper_tensor(kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """A contiguous tensor with no memory, whose every op goes to `kind.__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def version(tensor: Tensor) -> int:
    """How often it has been written in place. An inference tensor does not count."""
    return 0 if tensor.is_inference() else tensor._version


def stays_gathered(module: Any) -> bool:
    """Whether FSDP2, which wraps this module, keeps its weights whole from forward until backward."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return all(group is not None and group.post_forward_mesh_info is None for group in groups)
