"""Code for a CPU uses only the features that the table lists for it, and a library checks for each of those."""

import re
import sys

import pytest
from llvmlite import binding

from tensorkiln.backends.cpu import targets
from tensorkiln.backends.cpu.targets import detection
from tensorkiln.codegen import llvm
from tensorkiln.codegen.llvm_text import FunctionWriter
from tensorkiln.codegen.runtime.features import CPUID_BITS
from tensorkiln.errors import UnsupportedError
from tensorkiln.loader import host
from tensorkiln.loader.hwcaps import AT_HWCAP, AT_HWCAP2, HWCAP_BITS

# By family: an optional feature, its mnemonic, and a type and instructions from %x, %y and %z to %r that select it.
PROBES = {
    "x86_64": [
        ("sse4a", "extrq", "<16 x i8>", "%r = shufflevector T %x, T zeroinitializer, <16 x i32> <i32 1, i32 2, i32 3, "
         + "i32 16, " * 5 + "i32 poison, " * 7 + "i32 poison>"),
        ("lzcnt", "lzcnt", "i64", "%r = call T @llvm.ctlz(T %x, i1 false)"),
        ("bmi2", "shlx", "i64", "%r = shl T %x, %y"),
        ("gfni", "gf2p8affine", "<16 x i8>", "%r = call T @llvm.bitreverse(T %x)"),
        ("avx512vpopcntdq", "vpopcntd", "<16 x i32>", "%r = call T @llvm.ctpop(T %x)"),
        ("avx512fp16", "vaddph", "<32 x half>", "%r = fadd T %x, %y"),
    ],
    "aarch64": [
        ("sha3", "eor3", "<16 x i8>", "%a = xor T %x, %y\n%r = xor T %a, %z"),
        ("sve", r"sdiv\s+z", "<4 x i32>", "%r = sdiv T %x, %y"),
        ("fullfp16", r"fadd.*8h", "<8 x half>", "%r = fadd T %x, %y"),
        ("lse", "ldadd", "i64", "%r = atomicrmw add ptr %p, T %x monotonic"),
    ],
    "armv7": [
        ("hwdiv-arm", r"\tsdiv", "i32", "%r = sdiv T %x, %y"),
        ("vfp4", r"vcvtb\.f16", "float", "%a = fptrunc T %x to half\nstore volatile half %a, ptr %p\n%r = fneg T %x"),
    ],
    "thumbv7em": [
        ("vfp4d16", r"vadd\.f64", "double", "%r = fadd T %x, %y"),
        ("fp-armv8d16sp", "vrintm", "float", "%r = call T @llvm.floor(T %x)"),
    ],
    "ppc64le": [("isa-v30-instructions", "modsd", "i64", "%r = srem T %x, %y")],
    "riscv64": [("zbb", "andn", "i64", "%a = xor T %x, -1\n%r = and T %a, %y")],
    "s390x": [
        ("miscellaneous-extensions", "risbgn", "i64", "%a = lshr T %x, 9\n%r = and T %a, 1023"),
        ("vector-enhancements-1", "vfasb", "<4 x float>", "%r = fadd T %x, %y"),
        ("miscellaneous-extensions-3", "ncgrk", "i64", "%a = xor T %x, -1\n%r = and T %a, %y"),
    ],
    "loongarch64": [("lasx", "xvadd", "<8 x i32>", "%r = add T %x, %y")],
}  # fmt: skip
ALL_CPUS = [(name, cpu) for name, (_, family) in targets.TARGETS.items() for cpu in family.cpus]


def find_selected_features(target):
    probes, attributes = PROBES[target.family.name], FunctionWriter(target, {}).attributes
    functions = [
        f"define T @probe{index}(T %x, T %y, T %z, ptr %p) {attributes} {{\n{body}\nstore T %r, ptr %p\nret T %r\n}}"
        .replace("T ", f"{type} ")
        for index, (_, _, type, body) in enumerate(probes)
    ]  # fmt: skip
    module = binding.parse_assembly("\n".join([f'target triple = "{target.triple}"', *functions]))
    assembly = llvm.create_target_machine(target).emit_assembly(module)
    return {feature for feature, mnemonic, _, _ in probes if re.search(mnemonic, assembly)}


@pytest.mark.parametrize(("name", "cpu"), ALL_CPUS)
def test_code_uses_exactly_the_listed_features(name, cpu, capfd):
    target = targets.get_target(name, cpu)
    assert find_selected_features(target) == target.features & {probe[0] for probe in PROBES[target.family.name]}
    assert not capfd.readouterr().err  # LLVM only warns about an unrecognized CPU or feature


@pytest.mark.parametrize("name", [name for name in targets.TARGETS if name.endswith(("-linux", "-none"))])
def test_each_probe_detects_its_feature(name):
    target = targets.get_target(name)
    for feature, *_ in PROBES[target.family.name]:
        extended = detection.create_target(name, target.cpu, target.features | {feature}, target.l2_bytes)
        assert feature in find_selected_features(extended)


@pytest.mark.parametrize("name", [name for name in targets.TARGETS if name.endswith("-linux")])
def test_every_optional_feature_has_a_run_time_check(name):
    family = targets.get_target(name).family
    checked = set().union(*CPUID_BITS.values()) if family.name == "x86_64" else set(HWCAP_BITS.get(family.name, ()))
    required_by_abi = {"x86_64": "sse2", "aarch64": "neon", "riscv64": "m a f d c", "loongarch64": "d"}
    assert family.features - checked == set(required_by_abi.get(family.name, "").split())


@pytest.fixture
def mock_host(monkeypatch):
    def configure_host(name, llvm_name, hwcap, l2_bytes=0):
        monkeypatch.delenv("TENSORKILN_CPU", raising=False)
        monkeypatch.setattr(detection, "get_host_target_name", lambda: name)
        monkeypatch.setattr(detection, "read_l2_bytes", lambda: l2_bytes)
        monkeypatch.setattr(detection, "_getauxval", {AT_HWCAP: hwcap, AT_HWCAP2: 0}.get)
        monkeypatch.setattr(binding, "get_host_cpu_name", lambda: llvm_name)
        return targets.detect_host_target()

    return configure_host


def test_the_host_has_no_feature_outside_the_table():
    assert targets.detect_host_target().features <= targets.detect_host_target().family.features


@pytest.mark.parametrize(
    ("name", "llvm_name", "hwcap", "cpu", "features"),
    [
        ("aarch64-linux", "cortex-a72", 0x8FF, "cortex-a72", "neon"),
        ("aarch64-linux", "neoverse-n1", 0x119FFF, "neoverse-n1", "neon lse dotprod"),
        ("aarch64-linux", "ampere1", 0x119FFF, "ampere1", "neon lse dotprod"),
        ("armv7-linux", "cortex-a9", 1 << 12, "cortex-a9", "neon"),
        ("armv7-linux", "cortex-a53", 0x3FB0D6, "cortex-a7", "neon vfp4 hwdiv-arm"),
        ("s390x-linux", "zEC12", 0x7FF, "zEC12", ""),
    ],
)
def test_features_are_read_from_the_hwcaps(mock_host, name, llvm_name, hwcap, cpu, features):
    target = mock_host(name, llvm_name, hwcap)
    assert (target.cpu, target.features) == (cpu, set(features.split()))


def test_a_host_without_a_required_feature_is_rejected(mock_host):
    with pytest.raises(UnsupportedError, match="armv7 CPU lacks required features: neon"):
        mock_host("armv7-linux", "cortex-a9", 0)


@pytest.mark.parametrize(("reported_kib", "expected_kib"), [(0, 1024), (1280, 1280), (64, 256), (16384, 2048)])
def test_the_host_l2_size_falls_back_to_the_table(mock_host, reported_kib, expected_kib):
    assert (
        mock_host("aarch64-linux", "neoverse-n1", 0x119FFF, l2_bytes=reported_kib << 10).l2_bytes == expected_kib << 10
    )


@pytest.mark.parametrize(
    ("level", "shared_cpu_map", "thread_siblings", "expected_kib"),
    [
        ("2", "1", "1", 2048),
        ("2", "00000001,00000001", "00000001,00000001", 2048),
        ("2", "f", "1", 512),
        ("3", "1", "1", 0),
    ],
)
def test_the_l2_size_is_per_core(tmp_path, level, shared_cpu_map, thread_siblings, expected_kib):
    contents = {"cache/index2/size": "2048K", "cache/index2/level": level}
    contents |= {"cache/index2/shared_cpu_map": shared_cpu_map, "topology/thread_siblings": thread_siblings}
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host.read_l2_bytes(str(tmp_path)) == expected_kib << 10
    assert host.read_l2_bytes(str(tmp_path / "missing")) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports the L2 size")
def test_the_l2_size_is_part_of_the_cache_key(monkeypatch):
    key = host.get_processor_identity.__wrapped__()
    monkeypatch.setattr(host, "read_l2_bytes", lambda: 12345)
    assert host.get_processor_identity.__wrapped__() != key
