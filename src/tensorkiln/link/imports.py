"""The system symbols that a library may import. Any other undefined symbol is a link error."""

from tensorkiln.errors import UnsupportedError

_IEEE = "ceil floor fma fmax fmin fmod nearbyint rint round roundeven sqrt trunc"
_ARM_HELPERS = "idiv idivmod uidiv uidivmod ldivmod uldivmod l2f l2d ul2f ul2d f2lz d2lz f2ulz d2ulz"
_PROVIDERS = {
    "libc.so.6": "clock_gettime free getauxval getentropy getpid madvise malloc memcpy memmove memset mmap munmap "
    "pthread_create pthread_join sched_yield sem_destroy sem_init sem_post sem_wait",
    # LLVM calls these two libraries only on a CPU that lacks the instruction. Their results are exact, hence portable.
    "libm.so.6": " ".join(name + suffix for name in _IEEE.split() for suffix in ("", "f")),
    "libgcc_s.so.1": " ".join(f"__aeabi_{name}" for name in _ARM_HELPERS.split()),
}
_LIBRARIES = {name: library for library, names in _PROVIDERS.items() for name in names.split()}


def get_needed_libraries(imports: list[str]) -> list[str]:
    if unknown := [name for name in imports if name not in _LIBRARIES]:
        raise UnsupportedError(f"cannot link: the code needs {', '.join(unknown)}, which no allowed library provides")
    return sorted({_LIBRARIES[name] for name in imports})
