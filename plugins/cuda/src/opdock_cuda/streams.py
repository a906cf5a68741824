"""torch.cuda's streams and events, which serve ROCm builds too."""

from typing import Any

import torch

from opdock.plugin import Streams


class CudaStreams(Streams):
    def current_device(self) -> int:
        return torch.cuda.current_device()

    def new_stream(self, device: torch.device) -> torch.cuda.Stream:
        return torch.cuda.Stream(device)

    def current_stream(self, device: torch.device) -> torch.cuda.Stream:
        return torch.cuda.current_stream(device)

    def set_stream(self, stream: Any) -> None:
        torch.cuda.set_stream(stream)

    def new_event(self, device: torch.device, timing: bool) -> torch.cuda.Event:
        return torch.cuda.Event(enable_timing=timing)

    def handle(self, stream: Any) -> int:
        return int(stream.cuda_stream)
