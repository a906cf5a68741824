"""Kernels with one planted fault each. They start from right ones, which the suite must pass."""

import itertools

import torch

import opdock
from opdock import streams
from opdock.plugin import CompileError, Kernel, Refusal
from opdock.testing.conformance.cases import find_cases


def swiglu(plan, gate, up):
    return ((gate.float() * gate.float().sigmoid() * up).to(gate.dtype),)


def swiglu_backward(plan, grad_out, gate, up):
    a, sigmoid = gate.float(), gate.float().sigmoid()
    slope = sigmoid * (1 + a * (-a).sigmoid())
    return (slope * grad_out * up).to(gate.dtype), (a * sigmoid * grad_out).to(gate.dtype)


def rms_norm(plan, x, weight, eps):
    rstd = (x.float().square().mean(-1) + eps).rsqrt()
    return (x * rstd[..., None] * (1 if weight is None else weight)).to(x.dtype), rstd


def rms_norm_backward(plan, grad_y, x, weight, rstd, *, total=lambda terms: terms.sum(0)):
    normed, grad = x * rstd[..., None], grad_y.float() * (1 if weight is None else weight)
    grad_x = (rstd[..., None] * (grad - normed * (grad * normed).mean(-1, keepdim=True))).to(x.dtype)
    terms = (grad_y * normed).reshape(rstd.numel(), x.shape[-1])
    return grad_x, None if weight is None else total(terms).to(weight.dtype)


def gated(forward=swiglu, backward=swiglu_backward, plan=lambda call, chip: call):
    return "llm.swiglu", Kernel(plan, forward, backward)


def norm(forward=rms_norm, backward=rms_norm_backward):
    return "llm.rms_norm", Kernel(lambda call, chip: call, forward, backward)


def failures(planted, device, case, **entries):
    """Register the kernel, and yield the Result of each matching case that fails."""
    op, kernel = planted
    opdock.register_kernel(op, kernel, name="planted", device_type=device, dtypes=[torch.float16], **entries)
    results = (found.result() for found in find_cases("planted", case=f"*:{case}"))
    return (result for result in results if result.outcome == "failed")


def as_if_contiguous(tensor):
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape) if tensor.numel() <= room else tensor


def wrong_value():
    return gated(lambda plan, gate, up: swiglu(plan, up, gate))


def wrong_only_in_inference():
    return gated(lambda plan, gate, up: swiglu(plan, gate, up if plan.needs_grad else -up))


def wrong_on_odd_widths():
    def forward(plan, gate, up):
        (out,) = swiglu(plan, gate, up)
        if out.ndim and out.shape[-1] % 2:
            out[..., -1] = 0
        return (out,)

    return gated(forward)


def crashes_when_empty():
    return gated(lambda plan, gate, up: swiglu(1 // gate.numel(), gate, up))


def wrong_gradient():
    return gated(backward=lambda plan, grad, gate, up: (grad * up * gate.sigmoid(), swiglu(plan, gate, grad)[0]))


def needs_every_gradient():
    def backward(plan, grad_out, gate, up):
        return swiglu_backward(plan, grad_out * (len(plan.needs_grad) == 2), gate, up)

    return gated(backward=backward)


def ignores_strides():
    return gated(lambda plan, gate, up: swiglu(plan, as_if_contiguous(gate), as_if_contiguous(up)))


def ignores_stride_0():
    def backward(plan, grad_out, gate, up):
        if 0 in grad_out.stride():
            grad_out = grad_out.as_strided(grad_out.shape, (0,) * (grad_out.ndim - 1) + (1,))
        return swiglu_backward(plan, grad_out, gate, up)

    return gated(backward=backward)


def assumes_alignment():
    def forward(plan, gate, up):
        return swiglu(plan, gate.as_strided(gate.shape, gate.stride(), gate.storage_offset() // 8 * 8), up)

    return gated(forward)


def writes_to_an_input():
    return gated(lambda plan, gate, up: (gate.copy_(swiglu(plan, gate, up)[0]).clone(),), None)


def writes_before_an_input():
    def forward(plan, gate, up):
        gate.as_strided((1,), (1,), gate.storage_offset() - 1).zero_()
        return swiglu(plan, gate, up)

    return gated(forward)


def writes_to_its_saved_inputs():
    def backward(plan, grad_out, gate, up):
        grad_gate, grad_up = swiglu_backward(plan, grad_out, gate, up)
        return gate.copy_(grad_gate), up.copy_(grad_up)

    return gated(backward=backward)


def writes_to_the_incoming_gradient():
    def backward(plan, grad_out, gate, up):
        grad_gate, grad_up = swiglu_backward(plan, grad_out, gate, up)
        return grad_out.copy_(grad_gate), grad_up

    return gated(backward=backward)


def writes_to_a_residual():
    def backward(plan, grad_y, x, weight, rstd):
        gradients = rms_norm_backward(plan, grad_y, x, weight, rstd)
        rstd.zero_()
        return gradients

    return norm(backward=backward)


def returns_no_residual():
    return norm(lambda plan, x, weight, eps: rms_norm(plan, x, weight, eps)[:1], None)


def backward_does_not_compile():
    def backward(plan, grad_y, x, weight, rstd):
        raise CompileError("no such instruction")

    return norm(backward=backward)


def accumulates_in_half():
    def total(terms):
        running = terms.new_zeros(terms.shape[1], dtype=torch.float16)
        for row in terms.cpu():
            running = (running.cpu() + row).half()
        return running.to(terms.device)

    return norm(
        backward=lambda plan, grad_y, x, weight, rstd: rms_norm_backward(plan, grad_y, x, weight, rstd, total=total)
    )


def leaves_a_tail_unwritten():
    def forward(plan, gate, up):
        out, whole = gate.new_empty(gate.shape), gate.numel() // 8 * 8
        out.view(-1)[:whole] = swiglu(plan, gate, up)[0].reshape(-1)[:whole]
        return (out,)

    return gated(forward)


def writes_past_the_end():
    def forward(plan, gate, up):
        out, padded = gate.new_empty(gate.shape), -(-gate.numel() // 8) * 8
        if out.untyped_storage().nbytes() >= padded * out.element_size():  # aten checks what a native kernel would not
            out.as_strided((padded,), (1,)).zero_()
        return (out.copy_(swiglu(plan, gate, up)[0]),)

    return gated(forward)


def reuses_its_output():
    kept = {}
    return gated(lambda plan, gate, up: (kept.setdefault(gate.shape, swiglu(plan, gate, up)[0].contiguous()),))


def saves_another_residual():
    def forward(plan, x, weight, eps):
        y, rstd = rms_norm(plan, x, weight, eps)
        return y, 1 / rstd

    return norm(forward, lambda plan, grad_y, x, weight, rstd: rms_norm_backward(plan, grad_y, x, weight, 1 / rstd))


def swallows_nan():
    return gated(lambda plan, gate, up: (swiglu(plan, gate, up)[0].nan_to_num(),))


def falsely_deterministic():
    """It rounds at another point on every second call, as a sum of atomics would."""
    calls = itertools.count()

    def forward(plan, gate, up):
        return (torch.nn.functional.silu(gate) * up,) if next(calls) % 2 else swiglu(plan, gate, up)

    return gated(forward)


def sums_only_one_tile():
    def forward(plan, x, weight, eps):
        rstd = (x[..., :4096].float().square().sum(-1) / x.shape[-1] + eps).rsqrt()
        return (x * rstd[..., None] * (1 if weight is None else weight)).to(x.dtype), rstd

    return norm(forward)


def ignores_eps():
    return norm(lambda plan, x, weight, eps: rms_norm(plan, x, weight, 0))


def keeps_the_last_residual():
    kept = []

    def forward(plan, x, weight, eps):
        kept[:] = rms_norm(plan, x, weight, eps)
        return tuple(kept)

    return norm(forward, lambda plan, grad_y, x, weight, rstd: rms_norm_backward(plan, grad_y, x, weight, kept[1]))


def shares_a_workspace():
    kept = {}

    def forward(plan, gate, up):
        return swiglu(plan, kept.setdefault(gate.shape, torch.empty_like(gate)).copy_(gate), up)

    return gated(forward)


def miscompiled():
    compiled = torch.compile(
        lambda gate, up: swiglu(None, gate, up), backend=lambda graph, inputs: lambda a, b: [a + b]
    )
    return gated(lambda plan, gate, up: compiled(gate, up))


def refuses_everything():
    return gated(plan=lambda call, chip: Refusal("not today"))


def plan_raises():
    return gated(plan=lambda call, chip: chip["cores"])


def does_not_compile():
    def forward(plan, gate, up):
        raise CompileError("no such instruction")

    return gated(forward)


def _on_stream(choose, before=False, after=False):
    """swiglu on the stream that `choose(device)` gives, ordered with the current one before it, after it or neither."""

    def forward(plan, gate, up):
        current, other, out = streams.current(gate.device), choose(gate.device), gate.new_empty(gate.shape)
        if before:
            other.wait_stream(current)
        with other:
            out.copy_(swiglu(plan, gate, up)[0])
        if after:
            current.wait_stream(other)
        return (out,)

    return gated(forward)


def _first_current_stream():
    kept = {}
    return lambda device: kept.setdefault(device, streams.current(device))


def uses_its_own_stream():
    return _on_stream(streams.new, after=True)


def keeps_the_first_stream():
    return _on_stream(_first_current_stream())


def never_joins_its_stream():
    return _on_stream(_first_current_stream(), before=True)


def syncs_the_device():
    def forward(plan, gate, up):
        torch.accelerator.synchronize()
        return swiglu(plan, gate, up)

    return gated(forward)


def reads_to_the_host():
    return gated(lambda plan, gate, up: swiglu(gate.sum().item(), gate, up))


def keeps_a_workspace_on_the_first_device():
    kept = []

    def forward(plan, gate, up):
        kept.append(gate.new_zeros(1))
        return (swiglu(plan, gate, up)[0] + kept[0],)

    return gated(forward)


def changes_the_current_device():
    def forward(plan, gate, up):
        torch.accelerator.set_device_index(1)
        return swiglu(plan, gate, up)

    return gated(forward)


# Those that a real device can show too: (fault, the case that must catch it, what it must say).
STREAM_FAULTS = [
    (uses_its_own_stream, "stream:late-inputs", "when its inputs arrived late"),
    (keeps_the_first_stream, "stream:late-inputs", "when its inputs arrived late"),
    (never_joins_its_stream, "stream:busy-device", "while the default stream was busy"),
    (syncs_the_device, "stream:busy-device", "as a device-wide sync does"),
    (reads_to_the_host, "stream:no-host-wait", "capturable = true"),
]
