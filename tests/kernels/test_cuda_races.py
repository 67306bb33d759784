"""Each of the CUDA kernels on odd tensors, against the CPU kernel. `tools/gpu sanitize` runs these."""

import contextlib
import ctypes
import math

import pytest
import standin
import torch
from notebook import define
from reference import sparse_gradient
from targets import assert_stepped

import scriptoptim as so

SHAPES = [(1,), (515,), (4099,), (19, 33), (3, 2052), (301, 5), (70, 68), (5, 9, 7)]
COMPACT = {"state_dtype": "8bit", "stochastic_rounding": True}


def over_the_batch(params, **options):
    return define("torch._foreach_add_(p, g, alpha=-1.0 / sum([float(x.abs().sum()) for x in g]))")(
        params, **options
    )


CASES = {
    "update": (so.AdamW, torch.float32, {"max_grad_norm": 1.0, "capturable": True, "skip_nonfinite": True}),
    "codes": (so.AdamW, torch.bfloat16, COMPACT),
    "norms": (so.LAMB, torch.float32, {}),
    "rows and columns": (so.Adafactor, torch.float32, {}),
    "sums over the batch": (over_the_batch, torch.float32, {}),
    "sums over all groups": (so.Prodigy, torch.float32, {}),
    "sparse": (so.SparseAdam, torch.float32, {}),
    "sparse rows": (so.RowWiseAdagrad, torch.float32, {}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_no_fault_and_the_cpus_result(name):
    rule, dtype, options = CASES[name]
    starts = [torch.randn(math.prod(shape) + 1).to(dtype) for shape in SHAPES]
    gradient = (lambda param: sparse_gradient(param, 9)) if "sparse" in name else torch.randn_like
    steps = [[gradient(torch.empty(shape, dtype=dtype)) for shape in SHAPES] for _ in range(3)]
    results = []
    for device in ("cpu", "cuda"):
        buffers = [start.to(device, copy=True) for start in starts]
        # Every other parameter begins one element into its buffer, and so is not aligned.
        params = [(buffer[1:] if i % 2 else buffer[:-1]).view(SHAPES[i]) for i, buffer in enumerate(buffers)]
        opt = rule(params, lr=0.1, kernel="native", **options)
        with standin.switched_on("checking_races") if standin.is_wanted() else contextlib.nullcontext():
            for grads in steps:
                opt.step(grads=[grad.to(device) for grad in grads])
        assert_stepped(opt, "native", len(params))
        results.append(buffers)
    torch.testing.assert_close(*results, check_device=False)


# That the stand-in catches what it is there for.
FAULTS = {
    "x[threadIdx.x] = 1;": None,
    "x[threadIdx.x + 1] = 1;": "an access out of bounds",
    "*(float2*)(x + 1) = make_float2(1, 2);": "a misaligned access",
    "x[threadIdx.x] = x[0] + 1;": "a race",
    "__shared__ float s[64]; s[threadIdx.x] = x[threadIdx.x]; x[threadIdx.x] = s[63];": "a race",
    "if (threadIdx.x < 7) __syncthreads();": "a barrier that not all threads reach",
}


@pytest.mark.stand_in
@pytest.mark.parametrize("body", FAULTS)
def test_the_stand_in_finds_a_fault(body):
    cuda, x = standin.install(), torch.zeros(64, device="cuda")
    program, context, module, kernel = (ctypes.c_void_p() for _ in range(4))
    source = (
        f'extern "C" __global__ void k(const __grid_constant__ Argument in) {{ float* x = in.x; {body} }}'
    )
    cuda.nvrtcCreateProgram(ctypes.byref(program), b"struct Argument { float* x; };" + source.encode())
    assert cuda.nvrtcCompileProgram(program) == 0
    cuda.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(2**20))
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxPushCurrent_v2(context)
    cuda.cuModuleLoadData(ctypes.byref(module), cubin)
    cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"k")
    arguments = ctypes.pointer(ctypes.pointer(ctypes.c_void_p(x.data_ptr())))
    with standin.switched_on("checking_races"):
        status = cuda.cuLaunchKernel(kernel, 1, 1, 1, 64, 1, 1, 0, None, arguments, None)
    cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    cuda.cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
    assert (text.value.decode().partition(" in k,")[0] if status else None) == FAULTS[body]


@pytest.mark.stand_in
def test_the_stand_in_finds_a_missing_order_between_streams():
    opt, side = so.SGD(params := [torch.ones(3, device="cuda")], kernel="native"), torch.cuda.Stream()
    opt.step(grads=params)
    with torch.cuda.stream(side), pytest.raises(RuntimeError, match="with no order between them"):
        opt.step(grads=params)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        opt.step(grads=params)
    with pytest.raises(RuntimeError, match="with no order between them"):
        params[0].sum()
