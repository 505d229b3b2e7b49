"""Computes a chain of layers one spatial tile at a time, so that its intermediate results stay in the cache."""

from tensorkiln.backends.cpu import targets
from tensorkiln.backends.cpu.transforms.chains import Chain, find_profitable_chains
from tensorkiln.dialects.stablehlo import hlo
from tensorkiln.ir import Operation, Value, create_op, insert_before
from tensorkiln.ir.types import I32, Tensor
from tensorkiln.rewrite import erase_dead_code
from tensorkiln.transforms.tiling.producers import build_chain_tile
from tensorkiln.transforms.tiling.tiles import Span, split_axis


def tile_and_fuse(module: Operation, target: targets.CpuTarget) -> None:
    for block in [region.block for op in module.walk() for region in op.regions]:
        for chain in list(find_profitable_chains(block, target)):
            _fuse_chain(chain)
    erase_dead_code(module)


def _fuse_chain(chain: Chain) -> None:
    ops, y = [op for layer in chain.layers for op in layer.ops], chain.layers[-1].y

    def build_tile(*indices: Value) -> Value:
        return build_chain_tile(ops, (*map(split_axis, y.shape, chain.tile_shape, indices), Span(y.shape[3])))

    with insert_before(ops[-1]):
        body = hlo.build_body([Tensor((), I32)] * len(chain.tile_shape), build_tile)
        tiles = create_op("tk.spatial_tiles", (), None, {"counts": chain.counts}, [body])
        y.replace_uses(hlo.slice(tiles.result, (0,) * y.rank, y.shape))
