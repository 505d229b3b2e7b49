"""Checking, before any kernel runs, that the processor has the features that they use."""

from collections import defaultdict

from tensorkiln.codegen.runtime.definitions import Definition, define_machine_code
from tensorkiln.codegen.target import Target
from tensorkiln.dialects.kernel import k
from tensorkiln.ir import Value
from tensorkiln.ir.types import BOOL, I32, INDEX
from tensorkiln.loader.hwcaps import HWCAP_BITS

_EAX, _ECX, _EDX, _EBX = range(4)
CPUID_BITS = {  # (leaf, subleaf, register): each feature's bit
    (1, 0, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23, "avx": 28,
                   "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30,
                   "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12,
                   "avx512vpopcntdq": 14},
    (7, 1, _EAX): {"avxvnni": 4},
    (0x8000_0001, 0, _ECX): {"lzcnt": 5},
}  # fmt: skip
_OSXSAVE = 1 << 27
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE0}  # the XCR0 bits that show that the OS saves these registers
_X86_CHECK = "has_features"


def get_definitions(target: Target) -> list[Definition]:
    return [define_machine_code(_X86_CHECK, _encode_x86_check(target))] if target.family.name == "x86_64" else []


def emit_feature_check(target: Target) -> Value:
    if target.family.name == "x86_64":
        result: Value = k.call(_X86_CHECK, result=I32)
        return result.not_equals(0)
    masks: dict[int, int] = defaultdict(int)
    for name, (entry, bit) in HWCAP_BITS.get(target.family.name, {}).items():
        if target.system == "linux" and target.has_features(name):
            masks[entry] |= 1 << bit
    is_supported = k.constant(True, BOOL)
    for entry, mask in masks.items():
        is_supported &= (k.call("getauxval", k.index(entry), result=INDEX) & mask).equals(mask)
    return is_supported


def _encode_x86_check(target: Target) -> bytes:
    """Encoded here, because LLVM would use the features under test, and can assemble only for its host."""

    def encode_immediate(opcode: int, number: int) -> bytes:
        return bytes([opcode]) + number.to_bytes(4, "little")

    def encode_mask_check(register: int, mask: int) -> bytes:
        # mov eax, register; not eax; test eax, mask; jz 1f; xor eax, eax; pop rbx; ret; 1:
        return (
            bytes([0x89, 0xC0 | register << 3, 0xF7, 0xD0])
            + encode_immediate(0xA9, mask)
            + bytes.fromhex("7404 31c0 5bc3")
        )

    code = b"\x53"  # push rbx
    for (leaf, subleaf, register), bits in CPUID_BITS.items():
        mask = sum(1 << bit for name, bit in bits.items() if target.has_features(name))
        mask |= _OSXSAVE if leaf == 1 and target.has_features("avx") else 0
        if mask:  # mov eax, leaf; mov ecx, subleaf; cpuid
            code += (
                encode_immediate(0xB8, leaf)
                + encode_immediate(0xB9, subleaf)
                + b"\x0f\xa2"
                + encode_mask_check(register, mask)
            )
    if saved := sum(mask for name, mask in _SAVED_REGISTERS.items() if target.has_features(name)):
        code += encode_immediate(0xB9, 0) + b"\x0f\x01\xd0" + encode_mask_check(_EAX, saved)  # mov ecx, 0; xgetbv
    return code + encode_immediate(0xB8, 1) + b"\x5b\xc3"  # mov eax, 1; pop rbx; ret
