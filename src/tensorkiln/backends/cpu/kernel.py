"""A kernel whose target has a vector unit, and the cost model that decides whether it runs in parallel."""

from tensorkiln.backends.cpu.targets import CpuTarget
from tensorkiln.codegen.kernel import Kernel
from tensorkiln.ir import Operation
from tensorkiln.ir.types import I32

MIN_PARALLEL_CYCLES = 8_000  # a shorter kernel finishes before another thread could start
BYTES_PER_CYCLE = 16


class CpuKernel(Kernel):
    target: CpuTarget

    def estimate_cycles(self, dispatch: Operation) -> float:
        cycles = self.multiplies / self.multiplies_per_cycle + self.count_bytes(dispatch) / BYTES_PER_CYCLE
        return cycles + self.operations / self.target.get_lane_count(I32) / 2
