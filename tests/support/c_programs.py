"""Building C programs against compiled libraries, and running them natively or under qemu."""

import platform
import shutil
import subprocess

import pytest

# Maps each target to its Debian triple and its qemu architecture.
TOOLCHAINS = {
    "x86_64-linux": ("x86_64-linux-gnu", "x86_64"),
    "aarch64-linux": ("aarch64-linux-gnu", "aarch64"),
    "armv7-linux": ("arm-linux-gnueabihf", "arm"),
    "ppc64le-linux": ("powerpc64le-linux-gnu", "ppc64le"),
    "riscv64-linux": ("riscv64-linux-gnu", "riscv64"),
    "s390x-linux": ("s390x-linux-gnu", "s390x"),
}
HOST = f"{platform.machine()}-{platform.system().lower()}"


def require_tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run_c(directory, source, libraries, target=HOST, *, compiler="gcc", cpu=None, arguments=(), stdin=b""):
    """Builds and runs `source`, and returns its stdout. `cpu` is a qemu CPU model."""
    if target not in TOOLCHAINS:
        pytest.skip(f"no toolchain is known for {target}")
    triple, machine = TOOLCHAINS[target]
    emulator = [] if target == HOST else ["-L", f"/usr/{triple}"]
    emulator += ["-cpu", cpu] if cpu else []
    emulator = [require_tool(f"qemu-{machine}"), *emulator] if emulator else []
    main, program = directory / ("main.cpp" if compiler == "g++" else "main.c"), directory / "main"
    main.write_text(source)
    flags = ["-Wall", "-Wextra", "-Werror", "-pthread", "-Wl,--fatal-warnings", f"-Wl,-rpath,{directory}"]
    subprocess.run([require_tool(f"{triple}-{compiler}"), main, *libraries, *flags, "-o", program], check=True)
    return subprocess.run(
        [*emulator, program, *arguments], input=stdin, stdout=subprocess.PIPE, check=True, timeout=60
    ).stdout
