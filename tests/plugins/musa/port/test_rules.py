"""What the porter makes of one file. In a case, [[old|new]] marks a change, and all else must stay byte for byte."""

import json
import os
import re
from pathlib import Path

import pytest

from opdock_musa.port import PortError, port_source
from opdock_musa.port.text import MAX_SOURCE_BYTES

STABLE = "torch::headeronly::DeviceType::PrivateUse1"
QUIET = {
    "Windows' header": r"#include <[[ATen\cuda\CUDAContext.h|torch_musa/csrc/aten/musa/MUSAContext.h]]>",
    "escaped header": r'#include "[[c10\\cuda\\CUDAMacros.h|c10/musa/MUSAMacros.h]]"',
    "loosely spelt header": "#include <[[ ./c10/cuda/CUDAMacros.h |c10/musa/MUSAMacros.h]]>",
    "a splice after UTF-8": "// 表\\ \ncudaFree(p);",
    "keys over lines": "STABLE_TORCH_LIBRARY_IMPL(\n  ns,\n  [[CUDA|PrivateUse1]], // key\n  lib) {}",
    "keys past comments": "TORCH_LIBRARY_IMPL /* a */ (a, /* CUDA, */ [[CUDA|PrivateUse1]] /* b */, m) {}",
    "keys in a macro": "#define IMPL(ns) TORCH_LIBRARY_IMPL(ns, \\\n  [[CUDA|PrivateUse1]], m)\n",
    "keys in a wrapper": "TORCH_LIBRARY_IMPL_EXPAND(CONCAT(NAME, _ops), [[CUDA|PrivateUse1]], m) {}",
    "keys of functionalities": "TORCH_LIBRARY_IMPL(_, Autograd[[CUDA|PrivateUse1]], m) {}\n"
    "TORCH_LIBRARY_IMPL(a, Sparse[[CUDA|PrivateUse1]], m) {}",
    "other keys": "TORCH_LIBRARY_IMPL(CUDA, CPU, m) {} STABLE_TORCH_LIBRARY_IMPL(a, Meta, m) {}",
    "enums": "f(c10::DispatchKey::[[CUDA|PrivateUse1]], DeviceType::[[CUDA|PrivateUse1]], at::k[[CUDA|PrivateUse1]]);",
    "device checks": "f(x.is_[[cuda|privateuseone]](), p->device().is_[[cuda|privateuseone]]());",
    "an old device check": "AT_ASSERTM(x.[[type|device]]().is_[[cuda|privateuseone]]());",
    "a variable named as a check": "bool is_cuda = x.is_[[cuda|privateuseone]](); return is_cuda && args.is_cuda;",
    "stable tensor": f"STD_TORCH_CHECK(![[|(]]xs[i].t->[[is_cuda()|device().type() == {STABLE})]]);",
    "stable device": f"void f(torch::stable::Device d) {{ g([[|(]]d.[[is_cuda()|type() == {STABLE})]]); }}",
    "stable tensor's device": f"STD_TORCH_CHECK([[|(]]x.device().[[is_cuda()|type() == {STABLE})]]);",
    "stable macro": f"#define ON(x) [[|(]](x).[[is_cuda()|device().type() == {STABLE})]]\nSTD_TORCH_CHECK(ON(a));",
    "stable header": f"#include <torch/csrc/stable/ops.h>\nf([[|(]]x.[[is_cuda()|device().type() == {STABLE})]]);",
    "stable auto device": f"auto d = xs[0].device(); STD_TORCH_CHECK([[|(]]d.[[is_cuda()|type() == {STABLE})]]);",
    "autocast with a device": "at::autocast::cached_cast(f(a, b), x, at::k[[CUDA|PrivateUse1]]); log.is_enabled();",
    "names in messages": 'check([[cuda|musa]]Free(p), "cudaFree"); version.major = 1;',
    "trigraphs are plain text": 'f("what??/", [[cuda|musa]]Success); // really??/\n[[cuda|musa]]Free(p);',
    "stable streams": "aoti_torch_get_current_[[cuda|musa]]_stream(i, &s); "
    "torch_set_current_[[cuda|musa]]_stream(s, i);"
    "torch_get_[[cuda|musa]]_stream_from_pool(0, i, &s); torch_[[cuda|musa]]_stream_synchronize(s, i);"
    "torch_get_current_[[cuda|musa]]_blas_handle(&h); aoti_torch_create_[[cuda|musa]]_stream_guard(s, i, &g);"
    "aoti_torch_delete_[[cuda|musa]]_stream_guard(g); torch_c10_[[cuda|musa]]_free_error_msg(m);",
    "runtime": "*status = [[cuda|musa]]MemcpyAsync(a, b, n, [[cuda|musa]]MemcpyDeviceToHost, s);",
    "driver": "[[CU|MU]]result r = [[cu|mu]]CtxGetCurrent(&c); ok = r == [[CUDA|MUSA]]_SUCCESS;",
    "libraries": "[[cu|mu]]blasGemmEx(h, [[CU|MU]]BLAS_OP_T, [[CUDA|MUSA]]_R_16F); [[n|m]]cclAllReduce();",
    "number types": "__[[nv|mt]]_bfloat16 a; [[nv|mt]]_half b; int conv_half, inv_half2;",
    "comments": "// cudaFree\n/* cudaFree\n * at::cuda */ [[cuda|musa]]Free(p); // \\\ncudaFree(p);\n",
    "strings": r'f("\"cudaFree\\", [[cuda|musa]]Success, u8"cudaFree", ' + "'\"', [[cuda|musa]]Success, '\\'');",
    "raw strings": 'f(R"(")", LR"k(\n#include <cuda.h>\n)" cudaFree)k", [[cuda|musa]]Success);',
    "a raw string undoes splices": 'R"k()\\\nk" cudaFree)k"; [[cuda|musa]]Free(p);',
    "no raw string": 'FOR"(" [[cuda|musa]]Free ")"',
    "digit separators": "f(1'0, [[cuda|musa]]Success, 0xA'B, [[cuda|musa]]Success, 1e+5cudaFree);",
    "messages": "#error cudaFree isn't there\n#warning needs CUDA\n[[cuda|musa]]Free(p);",
    "an apostrophe in dead code": "#if 0\nit's old\n#endif\n[[cuda|musa]]Free(p);",
    "spliced name": "[[cu|mu]]\\\n[[da|sa]]Fr\\ \r\nee(p); at:\\\n:[[cuda|musa]]::f();",
    "spliced comment": "/\\\n/ cudaFree\n/\\\n* cudaFree *\\\n/ [[cuda|musa]]Free(p);",
    "spliced longer name": "my_\\\ncudaFree(p);",
    "spliced header": '#inc\\\nlude <[[cu|mu]]\\\n[[da|sa]].h>\n#include "[[cu|mu]]\\\n[[da|sa]].h"',
    "look-alikes": "int use_cuda, barracuda, cu_seqlens, $cudaFree, écudaFree; void pool_cudaFree();\n#if WITH_CUDA\n",
    "own macro": "#define CUDA_CHECK(e) check(e)\nCUDA_CHECK([[cuda|musa]]Free(p));",
    "own function": "template <class T> T* cudaNew(int cuSeqlens, std::vector<T> cudaList); auto p = cudaNew<int>(1);",
    "own variable": "[[cuda|musa]]Stream_t cudaStream; [[n|m]]cclComm_t *ncclComm; f(cudaStream, ncclComm);",
    "own class": "struct CUDAStream { c10::[[cuda|musa]]::[[CUDA|MUSA]]Stream inner; }; CUDAStream s;",
    "own enum": "enum class DeviceType { CPU, CUDA }; enum { kCUDA = 2 }; f(DeviceType::CUDA, kCUDA, my::kCUDA,"
    " at::DeviceType::[[CUDA|PrivateUse1]], torch::k[[CUDA|PrivateUse1]]);",
    "own namespace": "namespace my { namespace cuda { int n; } int m = cuda::n + my::cuda::n + my::at::cuda::n; }",
    "macro parameters": "#define PAIR(cudaFree, CUDA) cudaFree##CUDA + cudaFree\n",
    "a base class": "class Pool : public [[CUDA|MUSA]]Allocator {}; void f(const [[CUDA|MUSA]]Stream);",
    "nested namespaces": "namespace c10 { void f() {} namespace [[cuda|musa]] { } auto n = [[cuda|musa]]::g(); }",
    "joined namespaces": "namespace at::[[cuda|musa]]::detail { class [[CUDA|MUSA]]Event {}; }",
    "spaced namespaces": "const ::at :: [[cuda|musa]] /**/ :: [[CUDA|MUSA]]Guard g; thrust::[[cuda|musa]]::par;",
    "braces in branches": "namespace at {\n#if A\nvoid f() {\n#else\nvoid f(int) {\n#endif\n}}\nnamespace cuda {}",
    "aliases of namespaces": "namespace g = at::[[cuda|musa]]; auto s = g::getCurrent[[CUDA|MUSA]]Stream();",
    "using": "using namespace at; auto p = [[cuda|musa]]::getCurrentDeviceProperties();",
    "libcu++": "#include <[[cuda|musa]]/std/limits>\nreturn ::[[cuda|musa]]::std::numeric_limits<int>::max();",
    "includes": '  # /**/ include<[[cuda|musa]]_fp16.h> // cuda.h\n%:include "[[cublas_v2|mublas]].h"\n',
    "torch's includes": "#include <[[c10/cuda/CUDA|torch_musa/csrc/core/MUSA]]Guard.h>\n"
    '#include "ATen/[[cuda|musa]]/Atomic.[[cuh|muh]]"\n#include <torch/[[cuda|musa]].h>\n',
    "has_include": "#if __has_include(<[[cuda|musa]]_bf16.h>) && 1 < 2\n#endif",
    "other includes": '#include "cuda_utils.cuh"\n#include "my/cuda.h"\n#include <cub/cub.cuh>\n#include <a/cuInit.h>',
    "byte order mark and line ends": "\ufeff#include <[[cuda|musa]].h>\r\n// a\r[[cuda|musa]]Free(p);\n\r",
    "other encodings": "/* \udcb2\udce2 \udcff */ [[cuda|musa]]Free(p);",
    "host assembly": 'if (a) asm volatile("" ::: "memory"); else __asm__("pause");',
    "architecture 800": "#if !defined(__[[CUDA|MUSA]]_ARCH__) || (__[[CUDA|MUSA]]_ARCH__ < [[800|220]])\n"
    "#elif [[800|220]] <= __[[CUDA|MUSA]]_ARCH__\n#endif\n#ifdef __[[CUDA|MUSA]]_ARCH__\n#endif",
    "a shim's macros": "#define cudaFree \\\n musaFree\n#define cudaMalloc(...) musaMalloc(__VA_ARGS__)\n"
    "#define musaSuccess cudaSuccess\n[[cuda|musa]]Free(p);",
    "a shim's types": "typedef musaEvent_t cudaEvent_t; using cudaStream_t = musaStream_t; [[cuda|musa]]Event_t e;",
    "other aliases": "enum { cudaSuccess = musaSuccess }; auto cudaFree = ::musaFree; typedef ::MUresult CUresult;",
    "another vendor's shim": "#define [[cuda|musa]]Free hipFree\n",
    "other numbers": "int bits = 32, n = size % 32, num_warps = 32; half h = x & 31;",
    "names that torch_musa keeps": "CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_ASSERT(i);",
    "empty": "",
}
# Each has one warning, on its last line.
WARNED = {
    "PTX": ('asm volatile("mov.u32 %0, %%laneid;" : "=r"(i));', "inline PTX"),
    "PTX from a macro": ("__asm__ __volatile__(LOAD : );", "inline PTX"),
    "unknown call": ("[[cuda|musa]]Free(p);\nreturn cudaInvented(p);", "cudaInvented was left"),
    "unknown call after a directive": ("#ifdef A\n#endif\ncuInvented(p);", "cuInvented"),
    "unknown call in a macro": ("#define F cudaInvented()", "cudaInvented"),
    "unknown flag": ("if (flags & cudaInventedFlag) {}", "cudaInventedFlag"),
    "unknown bound": ("f(size > CUDA_INVENTED);", "CUDA_INVENTED"),
    "unknown library": ("cudnnHandle_t h;", "cudnnHandle_t"),
    "unknown name of torch's": ("at::native::sum_cuda(x);", "sum_cuda"),
    "unknown header": ('#include "cutlass/array.h"', "cutlass/array.h"),
    "computed header": ("#include HEADER", "HEADER"),
    "libcu++ beside an own namespace": ("namespace my::cuda {}\n::cuda::barrier<s> b;", "cuda::barrier"),
    "a namespace alone": ("WRAP(::cuda)::std::plus<> f;", "namespace cuda"),
    "nvcc": ("#ifdef __NVCC__", "__NVCC__"),
    "USE_CUDA": ("#ifdef USE_CUDA", "USE_MUSA"),
    "toolkit version": ("#if CUDA_VERSION >= 12000", "--map-version"),
    "library version": ("#if CUBLAS_VERSION > 110000", "CUBLAS_VERSION"),
    "another architecture": ("#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700", "__CUDA_ARCH__"),
    "one of two architectures": ("#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 890", "__CUDA_ARCH__"),
    "above an architecture": ("#if __CUDA_ARCH__ > 800", "__CUDA_ARCH__"),
    "a sum of architectures": ("#if __CUDA_ARCH__ >= 800 + 60", "__CUDA_ARCH__"),
    "a scaled architecture": ("#if 2 * __CUDA_ARCH__ >= 800", "__CUDA_ARCH__"),
    "Hopper": ("#if __[[CUDA|MUSA]]_ARCH__ >= [[900|310]]", "Hopper"),
    "architecture at run time": ("if (properties->major >= 8) {}", "architecture threshold"),
    "a branch for MUSA": ("#ifndef __MUSACC__\n#elif defined __[[CUDA|MUSA]]CC__", "already"),
    "a check for MUSA": ("if (x.is_[[cuda|privateuseone]]()) a(); else if (x.is_musa()) b();", "is_musa already"),
    "a device for MUSA": ("m = DeviceType::PrivateUse1;\nif (d == at::k[[CUDA|PrivateUse1]]) {}", "already"),
    "key taken as MUSA": ("TORCH_LIBRARY_IMPL(a, MUSA, m) TORCH_LIBRARY_IMPL(a, [[CUDA|PrivateUse1]], m)", "already"),
    "adding to libcu++": ("namespace cuda::std { template <> struct hash<A>; }", "musa::std"),
    "adding to libcu++ in steps": ("namespace cuda { namespace std {} }", "musa::std"),
    "warp macro": ("#define WARP_SIZE (32)", "warp size"),
    "warp constant": ("constexpr unsigned kThreadsPerWarp = 32u;", "warp size"),
    "lane": ("int l = threadIdx.x & 0x1F;", "warp size"),
    "lane by a difference": ("int l = threadIdx.x & (32 - 1);", "warp size"),
    "warp barrier": ("__syncwarp(0xffffffff);", "warp size"),
    "warp": ("int warp = t >> 5;", "warp size"),
    "warp mask": ("v += __shfl_down_sync(~0u, v, 16);", "warp size"),
    "pasted stem": ("#define CALL(f) cuda##f()", "##"),
    "pasted name": ("#define COPY(kind) cudaMemcpy ## kind", "##"),
    "pasted end": ("#define MINE(p) p##cudaFree", "##"),
    "pasted argument": ("#define W(n, f) my_##f\nW([[cuda|musa]]Success, 1)\nW(1, [[cuda|musa]]Free)", "pastes"),
    "a shim's function": ("int cudaFree(void* p) { return musaFree(p); }", "straight to musaFree"),
    "a shim's macro": ("#define cudaEventRecord(e) musaEventRecord(e, 0)", "straight to musaEventRecord"),
    "key through a macro": ("TORCH_LIBRARY_IMPL(a, KEY, m) {}\n#define KEY CUDA", "dispatch key"),
    "key through a wrapper": ("enum { CUDA };\nREGISTER(a, CUDA)", "dispatch key"),
    "key taken": (
        "TORCH_LIBRARY_IMPL(a, PrivateUse1, m) {}\nTORCH_LIBRARY_IMPL(a, [[CUDA|PrivateUse1]], m)",
        "already",
    ),
    "Autocast": ("TORCH_LIBRARY_IMPL(a, Autocast, m) {}", "AutocastPrivateUse1"),
    "Autocast excluded": ("ExcludeDispatchKeyGuard g(c10::DispatchKey::Autocast);", "AutocastPrivateUse1"),
    "autocast's state": ("if (at::autocast::is_enabled()) {}", "device type"),
    "autocast's cast": ("using namespace at::autocast;\ny = cached_cast(at::kHalf, f(x, 1));", "device type"),
    "autocast's macro": ("KERNEL_CUDA(mm, fp32)", "KERNEL_CUDA"),
    "version at run time": ("[[cuda|musa]]RuntimeGetVersion(&v);", "numbers differ"),
    "architecture kept for later": ("[[cuda|musa]]DeviceProp p;\nint sm = 10 * p.major + p.minor;", "threshold"),
    "another test of the target": ("#if CUB_PTX_ARCH > 0", "CUB_PTX_ARCH"),
    "old shuffle": ("v += __shfl_xor(v, 16);", "warp size"),
    "torch's header in quotes": ('#include "torch/csrc/cuda/Stream.h"', "no MUSA header"),
    "symbol": ('f = dlsym(library, "cuLaunchKernel");', "dlsym still gets"),
    "saved macro": ('#pragma push_macro("__CUDA_NO_HALF_OPERATORS__")', "push_macro still gets"),
    "library's path": ('dlopen("/usr/lib/libcuda.so.1", 0);', "libcuda"),
    "device format": ('format(R"(cuda:{})", i);', "cuda:{}"),
    "pasted device": ("#define ON(x, d) x.is_##d()\nON(x, cuda);", "ON pastes"),
    "is_cuda with no object": ("struct A : at::Tensor { bool ok() { return is_cuda(); } };", "is_cuda"),
    "own name that is CUDA's": ("int [[cuda|musa]]Error = 0; return [[cuda|musa]]Error;", "throughout"),
    "own name beside MUSA's": ("f(musaError); int [[cuda|musa]]Error = 0; g([[cuda|musa]]Error);", "throughout"),
    "own name that is MUSA's": ("int musaFree(void* p) {\nreturn [[cuda|musa]]Free(p); }", "declares that name"),
    "Shift JIS": ('f("\udc95\\", cudaSuccess);', "UTF-8"),
    "Shift JIS before a backslash": ('f("\udc95\\\\\\", cudaSuccess);', "UTF-8"),
    "ISO 2022": ('f("\x1b$B0"\x1b(B", cudaSuccess);', "UTF-8"),
    "header in another case": ("#include <aten/Cuda/cudacontext.h>", "spell it as they do"),
    "header by its whole path": ("#include </usr/local/cuda/include/cuda_runtime.h>", "spell it as they do"),
    "header that looks like a comment": ("#include <c10//cuda/CUDAMacros.h>", "could not be read"),
    "own header with backslashes": (r'#include "kernels\add.h"', "write /"),
    "source in a string": ('compile(R"(__global__ void k() {})");', "holds CUDA source"),
    "device string": ('torch::Device d("cuda:0");', '"cuda:0"'),
    "cuda()": ("y = x.cuda();", ".cuda()"),
    "own is_cuda": ("struct A { bool is_cuda() const; };\nf(x.is_cuda());", "is_cuda"),
    "own kCUDA and torch's": ("enum { kCUDA };\nnamespace at {\nauto d = kCUDA; }", "qualify"),
    "a stranger's kCUDA": ("auto d = tvm::kCUDA;", "tvm::kCUDA"),
    "stable check on a template": ("STD_TORCH_CHECK(std::get<0>(t).is_cuda());", "device().type()"),
    "stable check with no tensor": ("STD_TORCH_CHECK(x ON);\n#define ON .is_cuda()", "device().type()"),
    "unclosed comment": ("int a; /* cudaFree(p);", "never closed"),
    "unclosed raw string": ('f(R"x( cudaFree(p); )");', "never closed"),
}


def side(case, number):
    return re.sub(r"\[\[(.*?)\|(.*?)\]\]", lambda change: change[number], case).encode("utf-8", "surrogateescape")


def port_twice(data, **options):
    ported = port_source(data, **options)
    assert port_source(ported.text, **options).text == ported.text
    return ported


@pytest.mark.parametrize("case", QUIET.values(), ids=QUIET)
def test_ports_without_a_warning(case):
    ported = port_twice(side(case, 1))
    assert (ported.text, ported.warnings) == (side(case, 2), ())


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("case", "words"), WARNED.values(), ids=WARNED)
def test_warns_with_file_and_line(case, words, line_end):
    case = '/* one\ntwo */ R"(\n)" \\\n;\n' + case
    ported = port_twice(side(case.replace("\n", line_end), 1), filename="k.cu")
    assert ported.text == side(case.replace("\n", line_end), 2)
    (warning,) = ported.warnings
    assert (warning.file, warning.line) == ("k.cu", case.count("\n") + 1) and words in warning.message


@pytest.mark.parametrize("ending", ["表", "表 ", "表\t\r", "縺表"])  # the last one's first three bytes are valid UTF-8
def test_each_shift_jis_comment_that_may_hide_a_line_is_warned_about(ending):
    ported = port_twice(f"// あ {ending}\ncudaFree(p);\n// あ\n// {ending}\ncudaFree(q);".encode("shift_jis"))
    assert [warning.line for warning in ported.warnings if "UTF-8" in warning.message] == [1, 4]


def test_an_outside_file_of_cases():
    if not (path := os.environ.get("PORT_CASES")):
        pytest.skip("PORT_CASES names no JSON file of cases")
    cases = json.loads(Path(path).read_bytes())
    assert cases
    for case in cases:
        ported = port_twice(case["input"].encode("utf-8", "surrogateescape"), filename=case["filename"])
        text = ported.text.decode("utf-8", "surrogateescape")
        assert [part for part in case["must_contain"] if part not in text] == [], case["name"]
        assert [part for part in case["must_not_contain"] if part in text] == [], case["name"]
        assert bool(ported.warnings) == case["must_warn"], case["name"]


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_wide_encoding_is_kept(codec):
    ported = port_twice("\ufeff// é 中\r\ncudaFree(p);".encode(codec))
    assert (ported.text, ported.warnings) == ("\ufeff// é 中\r\nmusaFree(p);".encode(codec), ())


@pytest.mark.parametrize("data", ["cudaFree(p);".encode("utf-16-le"), "cudaFree(p);".encode("utf-16") + b"x"])
def test_what_is_not_text_is_left_with_a_warning(data):
    ported = port_source(data)
    assert ported.text == data and "not ported" in ported.warnings[0].message


def test_text_comes_back_as_text_and_a_path_is_refused():
    assert port_source("cudaFree(p);").text == "musaFree(p);"
    with pytest.raises(TypeError, match="port_tree"):
        port_source(Path("k.cu"))
    with pytest.raises(PortError, match="8 MiB"):
        port_source(b" " * (MAX_SOURCE_BYTES + 1))


def test_the_version_is_mapped_on_request():
    ported = port_twice("#if CUDA_VERSION > 1 && CUDART_VERSION > 1 // CUDA_VERSION", map_version=True)
    assert (ported.text, ported.warnings) == ("#if MUSA_VERSION > 1 && MUSART_VERSION > 1 // CUDA_VERSION", ())


def test_own_mappings_add_replace_and_pin():
    mappings = {"cudaNew": "my::make", "cudaFree": "drop", "cudaMalloc": "cudaMalloc", "__NVCC__": "__NVCC__"}
    mappings |= {"cudnn.h": "dnn/all.h", "cuda.h": "cuda.h", "WITH_GPU": "WITH_MT", "is_cuda": "is_musa"}
    case = "#include <[[cudnn|dnn/all]].h>\n#include <cuda.h>\n#if __NVCC__ || WITH_[[GPU|MT]]\n"
    case += '[[cudaNew|my::make]]([[cudaFree|drop]], cudaMalloc, "cudaNew", cudaNewer2, x.is_[[cuda|musa]]());'
    ported = port_twice(side(case, 1), mappings=mappings)
    assert ported.text == side(case, 2) and [w.message.split()[0] for w in ported.warnings] == ["cudaNewer2"]


@pytest.mark.parametrize(
    "mappings",
    [
        {"a": "b; system()"},
        {"a": ""},
        {"a": 1},
        {"a b": "c"},
        {"a.h": 'b.h"\n#define x'},
        {"a": "b", "b": "c"},
        {"a": "cudaFree"},
        {"a": "at::cuda::f"},
        {"a.h": "cuda.h"},
        ["a=b"],
    ],
    ids=str,
)
def test_a_mapping_that_is_no_name_or_is_not_final_is_refused(mappings):
    with pytest.raises(PortError, match=r"expected|final"):
        port_source("", mappings=mappings)
