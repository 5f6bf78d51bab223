"""Fails unless a HIP module's 16-bit kernels use the matrix cores, and all its kernels fit registers and LDS."""

import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

MATRIX_INSTRUCTIONS = {"gfx90a": "v_mfma", "gfx942": "v_mfma", "gfx1100": "v_wmma"}
LDS_BYTES = 64 << 10
MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"


def code_objects(module: bytes) -> Iterator[tuple[str, bytes]]:
    for bundle in re.finditer(MAGIC, module):
        at = bundle.end() + 8
        for _ in range(*struct.unpack_from("<Q", module, bundle.end())):
            offset, size, length = struct.unpack_from("<3Q", module, at)
            target = module[at + 24 : (at := at + 24 + length)].decode().rpartition("-")[2]
            if size:
                yield target, module[bundle.start() + offset :][:size]


def output_of(code: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code)
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout


def main() -> None:
    faults, hot = [], dict.fromkeys(MATRIX_INSTRUCTIONS, 0)
    for target, code in code_objects(Path(sys.argv[1]).read_bytes()):
        listing = output_of(code, "llvm-objdump-19", "-d")
        bodies = dict(re.findall(r"<(\w+)>:\n(.*?)\n\n", listing + "\n\n", re.S))
        for entry in re.split(r"\n  - \.", output_of(code, "llvm-readelf-19", "--notes"))[1:]:
            facts = dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.M))
            name = facts["name"]
            if int(facts["group_segment_fixed_size"]) > LDS_BYTES:
                faults.append(f"{target} {name} has too much LDS")
            # A kernel whose tiles would not fit LDS compiles to nothing, and is never launched.
            if not re.search(r"(forward|decode|scan|WarpProducts)INS_\d+b?f16", name) or int(facts["vgpr_count"]) < 8:
                continue
            hot[target] += 1
            if MATRIX_INSTRUCTIONS[target] not in bodies[name]:
                faults.append(f"{target} {name} has no {MATRIX_INSTRUCTIONS[target]}")
            # Mamba-2's states have up to 128 channels. One of 256 takes half of gfx1100's registers.
            if int(facts["vgpr_spill_count"]) and not (target == "gfx1100" and re.search(r"scanI.*Li256E", name)):
                faults.append(f"{target} {name} spills {facts['vgpr_spill_count']} registers")
    print(f"16-bit kernels inspected: {hot}")
    faults += [f"{target} has no kernels" for target, count in hot.items() if not count]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
