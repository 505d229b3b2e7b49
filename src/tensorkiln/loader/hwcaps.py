"""The bit of Linux's auxiliary vector that reports each optional feature of the families other than x86-64."""

AT_HWCAP, AT_HWCAP2 = 16, 26

# By family, then by feature: (entry, bit). A feature without a row is part of the family's Linux ABI.
# POWER and IBM Z report an architecture level, which includes every feature that shares its bit here.
HWCAP_BITS: dict[str, dict[str, tuple[int, int]]] = {
    "aarch64": {"lse": (AT_HWCAP, 8), "dotprod": (AT_HWCAP, 20)},
    "armv7": {"neon": (AT_HWCAP, 12), "vfp4": (AT_HWCAP, 16), "hwdiv-arm": (AT_HWCAP, 17)},
    "ppc64le": {
        "vsx": (AT_HWCAP, 7),
        **dict.fromkeys(("isa-v30-instructions", "power9-altivec", "power9-vector"), (AT_HWCAP2, 23)),
    },
    "s390x": {
        **dict.fromkeys(("vector", "load-store-on-cond-2", "miscellaneous-extensions"), (AT_HWCAP, 11)),
        "vector-enhancements-1": (AT_HWCAP, 13),
        "vector-enhancements-2": (AT_HWCAP, 15),
    },
    "loongarch64": {"lsx": (AT_HWCAP, 4)},
}
