"""What CUDA's and torch's names are called on MUSA, and what a name of CUDA's looks like."""

import itertools
import re
from importlib import resources
from pathlib import PurePosixPath

_PREFIXES = {"cu": "mu", "CU": "MU", "nv": "mt", "NV": "MT", "nccl": "mccl"}


def respell(name: str) -> str:
    """The vendor's rule. It says nothing about whether MUSA has the name."""
    name = name.replace("cuda", "musa").replace("CUDA", "MUSA").replace("Cuda", "Musa")
    return re.sub("^(make_|_*)(cu|CU|nv|NV|nccl)", lambda found: found[1] + _PREFIXES[found[2]], name)


def table(text: str) -> dict[str, str]:
    """Reads entries such as `cudaFree{,Host}`, or `old=new` where the rule does not hold. `;` starts a comment."""
    names = {}
    for entry in re.sub(";.*", "", text).split():
        pattern, _, irregular = entry.partition("=")
        for parts in itertools.product(*(part.split(",") for part in re.split("[{}]", pattern))):
            name = "".join(parts)
            names[name] = irregular or respell(name)
    return names


SDK = table(resources.files("opdock_musa.port").joinpath("sdk_names.txt").read_text("utf-8"))

# torch's macros and C functions, which no namespace sets apart.
TORCH_GLOBALS = table("""
    C10_CUDA_{CHECK,CHECK_WARN,KERNEL_LAUNCH_CHECK,ERROR_HANDLED,IGNORE_ERROR,DRIVER_CHECK,API,EXPORT,IMPORT}
    AT_CUDA_{,DRIVER_}CHECK TORCH_CUDABLAS_CHECK TORCH_CUSOLVER_CHECK=TORCH_MUSOLVER_CHECK REGISTER_CUDA_DISPATCH
    STD_CUDA_{CHECK,KERNEL_LAUNCH_CHECK} CUDA{,Stream}Guard{Handle,Opaque}
    aoti_torch_get_current_cuda_stream aoti_torch_{create,delete}_cuda_{,stream_}guard aoti_torch_cuda_guard_set_index
    aoti_torch_device_type_cuda=aoti_torch_device_type_privateuse1
    torch_{set_current_cuda_stream,get_cuda_stream_from_pool,cuda_stream_synchronize,get_current_cuda_blas_handle}
    torch_c10_cuda_{check_msg,free_error_msg}
""")
GLOBALS = SDK | TORCH_GLOBALS

# Names inside torch's namespaces. A project may well have a CUDAStream or a kCUDA of its own.
TORCH_MEMBERS = table("""
    {getCurrent,getDefault,setCurrent}CUDAStream
    CUDA{Stream,Event,Graph,MultiStreamGuard,StreamCaptureModeGuard,GuardImpl} {,Optional}CUDA{,Stream}Guard
    CUDA{Allocator,AllocatorConfig,CachingAllocator,GeneratorImpl,GeneratorState} getCUDADeviceAllocator
    {getDefault,create}CUDAGenerator PhiloxCudaState philox_cuda_state getCurrentCUDABlas{,Lt}Handle
    empty_{,strided_}cuda c10_cuda_check_implementation kCUDA=kPrivateUse1
""")

DISPATCH_KEYS = {
    f"{kind}CUDA": f"{kind}PrivateUse1"
    for kind in ("", "Autograd", "Autocast", "Sparse", "SparseCsr", "Quantized", "NestedTensor")
}
KEY_ENUMS = frozenset({"DispatchKey", "DeviceType", "Backend"})

# torch_musa keeps torch's spelling of these.
KEPT = frozenset(
    table("""
    CUDA_KERNEL_{ASSERT,ASSERT_MSG,LOOP,LOOP_TYPE} CUDA_NUM_THREADS TORCH_CUDA_{CPP,CU}_API getCurrentCUDASparseHandle
    """)
)

# The shapes of NVIDIA's names, and of torch's for CUDA. `cu_seqlens`, `use_cuda` and `WITH_CUDA` have none of them.
FOREIGN = re.compile(
    r"(?:make_|PFN_)?cu(?:da)?[A-Z]|CU(?:[a-z]{3}|_[A-Z]|DA\w)|_+(?:cuda|CUDA|nv_|nvvm_|NV_|NVCC|NVPTX)"
    r"|nv_(?:bfloat|half|fp)|NV_(?:IF|DISPATCH|PROVIDES|IS)_|CUB_(?:PTX|WRAPPED)_|KERNEL_(?:\w+_)?CUDA$"
    r"|(?:cu(?:blas|sparse|solver|rand|fft|dnn|dss|pti|tensor)|nccl|nv(?:rtc|ml|tx|jpeg|shmem)|npp[is])[A-Z]|curand_"
    r"|(?:CU(?:BLAS|BLASLT|SPARSE|SOLVER|RAND|FFT|DNN|DSS|PTI|TLASS|TE)|NCCL|NV(?:RTC|ML|TX|JPEG|SHMEM))_"
    r"|(?:AT|C10|TORCH|STD)_(?:\w+_)?CU(?:DA|DNN|BLAS|SPARSE|SOLVER)|(?:aoti_)?torch_(?:\w+_)?cuda"
    r"|(?:[gs]et|has|create|lazyInit|Optional)\w*CUDA|kDLCUDA|(?:nvcuda|cutlass|cute|CudaHostAdapter|at_cuda_detail)$"
)
# What libcu++ has in `cuda::`, a namespace that many a project has as well.
LIBCUDACXX = re.compile(
    r"(?:atomic(?:_ref|_thread_fence)?|barrier|latch|\w+_semaphore|(?:make_)?pipeline\w*|memcpy_async|aligned_size_t|ptx"
    r"|thread_scope\w*|memory_order\w*|\w+_iterator|m(?:ax|in)imum|ceil_div|stream_ref|proclaim_\w+)$"
)

_SDK_HEADERS = table("""
    cuda{,Typedefs,Profiler,GL,EGL}.h cuda_{runtime,runtime_api,device_runtime_api,profiler_api,occupancy,stdint}.h
    cuda_{fp16,bf16}.{h,hpp} cuda_fp8.h cuda_{pipeline,awbarrier}{,_primitives}.h cuda_{texture,surface}_types.h
    cuda_{gl,egl}_interop.h cuComplex.h cublas{,Lt,_api}.h cublas_v2.h=mublas.h cusparse{,_v2}.h cufft{,Xt}.h
    curand{,_kernel,_normal,_uniform}.h curand_philox4x32_x.h=murand_philox4x32_10.h cusolver{Dn,Sp,_common}.h
    nvfunctional nccl.h
""")
# torch_musa has its own version of these headers. It generates the rest of torch's, by the rule in `header`.
_CORE = """
    c10/cuda/CUDA{Stream,Guard,Event,Exception,Functions,MiscFunctions,CachingAllocator,AllocatorConfig}.h
    c10/cuda/CUDA{GraphsC10Utils,DeviceAssertionHost}.h {c10,ATen}/cuda/PeerToPeerAccess.h
    ATen/cuda/{CUDAEvent,CachingHostAllocator,PinnedMemoryAllocator}.h
    c10/cuda/impl/CUDAGuardImpl.h=GuardImpl.h ATen/cuda/CUDADevice.h=Device.h
"""
_ATEN = """
    ATen/cuda/{CUDAContext,CUDAContextLight,CUDABlas,CUDAGeneratorImpl,CUDAGraph,Exceptions}.h
    ATen/cuda/CUDAGraphsUtils.cuh ATen/cuda/detail/{UnpackRaw,PhiloxCudaStateRaw}.cuh
"""
HEADERS = _SDK_HEADERS | {
    old: f"torch_musa/csrc/{folder}/{new.rpartition('/')[2].replace('.cuh', '.muh')}"
    for folder, entries in (("core", _CORE), ("aten/musa", _ATEN))
    for old, new in table(entries).items()
}
_GENERATED = re.compile(
    r"(?:ATen/(?:native/(?:\w+/)?)?cuda/|c10/cuda/|cuda/std/)[\w/.-]+|THC/\w+\.cuh|torch/cuda\.h|ATen/CUDAFunctions\.h"
    r"|ATen/ops/\w+_cuda_dispatch\.h|thrust/system/cuda/[\w/.]+"
)
_HEADERS_IN_LOWER_CASE = frozenset(map(str.lower, HEADERS))
_GENERATED_IN_ANY_CASE = re.compile(_GENERATED.pattern, re.IGNORECASE)
FOREIGN_HEADER = re.compile(
    r"(?:cudnn\w*|cudss|cupti\w*|cutensor|cufile|cusparseLt|cuda_fp[46]|npp\w*|nv(?:rtc|ml|jpeg|shmemx?|ToolsExt))\.h$"
    r"|(?:cutlass|cute|nvtx3|nv)/|(?:ATen|c10|torch)/.*(?i:cuda|cudnn)"
)


def plain_path(path: str) -> str:
    """A header's path without Windows' backslashes, doubled slashes, `.` or spaces around it."""
    return str(PurePosixPath(path.strip().replace("\\", "/")))


def resembles_header(path: str) -> bool:
    """Whether it is a header that `header` knows, but for its case or the include folder in front."""
    ending = path.lower().rpartition("include/")[2]
    return ending in _HEADERS_IN_LOWER_CASE or _GENERATED_IN_ANY_CASE.fullmatch(ending) is not None


def header(path: str) -> str | None:
    """MUSA's header for one of CUDA's or torch's."""
    if path not in HEADERS and _GENERATED.fullmatch(path):
        return re.sub(r"\.cuh$", ".muh", path.replace("cuda", "musa").replace("CUDA", "MUSA"))
    return HEADERS.get(path)
