"""The hooks against cudaTypedefs.h, which lists every ABI of every driver function."""

import re
import site
from pathlib import Path

from simulator.programs import simulate

HEADER = Path(site.getsitepackages()[0], "nvidia/cu13/include/cudaTypedefs.h")
# With 32-bit addresses or sizes, which no 64-bit context accepts; or only ever counted.
LEFT_ALONE = {
    *("cuMemAlloc", "cuMemAllocPitch", "cuMemFree", "cuMemGetInfo", "cuMemGetAddressRange"),
    *("cuMemcpyDtoD", "cuMemcpyDtoDAsync", "cuMemcpy2D", "cuMemcpy2DUnaligned", "cuMemcpy2DAsync"),
    *("cuMemcpy3D", "cuMemcpy3DAsync", "cuArrayCreate", "cuArray3DCreate", "cuCtxCreate"),
    *("cuDeviceTotalMem", "cuModuleGetGlobal", "cuMemAllocHost", "cuMemHostRegister"),
}


def resolve(requests, mode):
    """For each request, the library and the symbol that cuGetProcAddress answers with."""
    source = f"""
        resolver, found = library.cuGetProcAddress_v2, []
        for name, version, flags in {requests!r}:
            function, info = ctypes.c_void_p(), (ctypes.c_char_p * 4)()
            resolver(name.encode(), byref(function), version, c_uint64(flags), None)
            known = ctypes.CDLL(None).dladdr(function, info)
            found.append([Path(info[0].decode()).name, info[2].decode()] if known else ["", ""])
        finish(found)
        """
    return simulate(source, env={"GPUMEM_MODE": mode}).result


def test_each_abi_of_a_hooked_function_gets_the_hook_of_its_own_symbol():
    abis = set(re.findall(r"\*PFN_(cu\w+?)_v(\d+)", HEADER.read_text()))
    requests = [(name, int(version), flags) for name, version in abis for flags in (0, 1, 2)]
    stock, ours = resolve(requests, "off"), resolve(requests, "replace")
    assert [symbol for _, symbol in ours] == [symbol for _, symbol in stock]

    answers = [(name, *answer) for (name, _, _), answer in zip(requests, ours, strict=True)]
    hooked = {name for name, owner, _ in answers if owner == "libgpumem.so"}
    missed = {
        symbol for name, owner, symbol in answers if name in hooked and owner != "libgpumem.so"
    }
    assert missed == LEFT_ALONE
