"""The child that starts CUDA through the driver's own library. With "memory" it also tests device 0's."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

from slurm_gpuhealth.sources.child import say, serve

_CHUNK = 32 << 20


class CudaError(Exception):
    pass


class Cuda:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")

    def __call__(self, function: str, *args: object) -> None:
        if code := getattr(self._library, function)(*args):
            raise CudaError(function, code)


def _test_memory(cuda: Cuda) -> int:
    """Fill most of the free memory and read it back, twice, so that every bit is both 0 and 1.

    Each chunk has a value of its own, so that two addresses that reach one cell also show.
    Returns the number of chunks that came back wrong.
    """
    device, context, free, total, start = c_int(), c_void_p(), c_size_t(), c_size_t(), c_uint64()
    cuda("cuDeviceGet", byref(device), 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuMemGetInfo_v2", byref(free), byref(total))
    # On a GH200 or GB200, Linux may keep its page cache in GPU memory, which looks the same. gpuhc does not drop it.
    if free.value < total.value / 2:
        raise CudaError("cuMemGetInfo_v2", 2)  # another process holds it, so a pass would prove little
    size = int(free.value * 0.9) // 4 * 4
    cuda("cuMemAlloc_v2", byref(start), c_size_t(size))
    chunks = [(start.value + offset, min(_CHUNK, size - offset)) for offset in range(0, size, _CHUNK)]
    buffer, wrong = ctypes.create_string_buffer(min(_CHUNK, size)), 0
    memcmp = ctypes.CDLL(None).memcmp
    for flip in (0, 0xFFFFFFFF):
        values = [((0x55AA55AA + 0x9E3779B1 * number) & 0xFFFFFFFF) ^ flip for number in range(len(chunks))]
        for (address, length), value in zip(chunks, values, strict=True):
            cuda("cuMemsetD32_v2", c_uint64(address), c_uint(value), c_size_t(length // 4))
        cuda("cuCtxSynchronize")
        for (address, length), value in zip(chunks, values, strict=True):
            cuda("cuMemcpyDtoH_v2", buffer, c_uint64(address), c_size_t(length))
            # If the first word is right and each equals the next, all are. Copying the chunk would take far longer.
            uneven = memcmp(buffer, byref(buffer, 4), c_size_t(length - 4))
            wrong += bool(uneven) or c_uint.from_buffer(buffer).value != value
    return wrong


def _work(args: list[str]) -> None:
    try:
        cuda = Cuda()
    except OSError:
        say(no_library=True)
        return
    count = c_int()
    try:
        cuda("cuInit", 0)
        cuda("cuDeviceGetCount", byref(count))
        say(devices=count.value)
        if "memory" in args:
            say(wrong=_test_memory(cuda))
    except CudaError as error:
        say(call=error.args[0], error=error.args[1])


if __name__ == "__main__":
    serve(_work)
