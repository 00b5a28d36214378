"""Run a kernel that writes one word, through libcuda alone. With "illegal", it then writes through a null pointer.

That is the commonest bug of CUDA programs. The driver logs an XID and stops only this process's context.
"""

from __future__ import annotations

from ctypes import addressof, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

from slurm_gpuhealth.sources.child import say, serve
from slurm_gpuhealth.sources.cuda_probe import Cuda, CudaError

WORD = 0x600D
# The driver compiles this for whichever GPU it has. The address is a parameter, so that no compiler can see the bug.
PTX = f"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry write_word(.param .u64 address)
{{
    .reg .b64 %rd<2>;
    .reg .b32 %r<2>;
    ld.param.u64 %rd1, [address];
    mov.u32 %r1, {WORD};
    st.global.u32 [%rd1], %r1;
    ret;
}}
"""


def _launch(cuda: Cuda, kernel: c_void_p, address: c_uint64) -> None:
    parameters = (c_void_p * 1)(addressof(address))
    # One block of one thread, no shared memory, the default stream.
    cuda("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
    cuda("cuCtxSynchronize")


def _write(cuda: Cuda, illegal: bool) -> None:
    device, context, module, kernel, address, word = c_int(), c_void_p(), c_void_p(), c_void_p(), c_uint64(), c_uint()
    cuda("cuInit", 0)
    cuda("cuDeviceGet", byref(device), 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuModuleLoadData", byref(module), PTX.encode())
    cuda("cuModuleGetFunction", byref(kernel), module, b"write_word")
    cuda("cuMemAlloc_v2", byref(address), c_size_t(4))
    cuda("cuMemsetD32_v2", address, c_uint(0), c_size_t(1))
    _launch(cuda, kernel, address)
    cuda("cuMemcpyDtoH_v2", byref(word), address, c_size_t(4))
    say(wrote=word.value == WORD)
    if illegal:
        _launch(cuda, kernel, c_uint64(0))


def _work(args: list[str]) -> None:
    try:
        _write(Cuda(), "illegal" in args)
    except OSError:
        say(no_library=True)
    except CudaError as error:
        say(call=error.args[0], error=error.args[1])


if __name__ == "__main__":
    serve(_work)
