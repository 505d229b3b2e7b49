"""Custom assembly formats, keyed by op or dialect name. An op with no writer is printed in the generic format."""

from tensorkiln.formats.mlir.assembly_formats import builtin, shardy, stablehlo, tensorflow

READERS = builtin.READERS | shardy.READERS | stablehlo.READERS | tensorflow.READERS
WRITERS = builtin.WRITERS | stablehlo.WRITERS | tensorflow.WRITERS
