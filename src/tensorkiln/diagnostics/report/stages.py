"""Records the IR text after each pass, with value ids that are stable across passes."""

from tensorkiln.formats.mlir.assembly_formats import WRITERS
from tensorkiln.formats.mlir.op_printer import OpPrinter
from tensorkiln.ir import Operation, Value

MAX_ELEMENTS = 16
ID_DELIMITER = "\x01"  # delimits the id after a value's name; the printer escapes it in model strings


class Stages:
    """An observer of passes. `texts` has None for a pass that changed nothing."""

    def __init__(self) -> None:
        self.texts: list[tuple[str, str | None]] = []
        self._identities: dict[Value, int] = {}
        self._latest = ""

    def __call__(self, name: str, module: Operation) -> None:
        if module.body.first and module.body.first.dialect == "k":  # too long to read; `--asm` lists the kernels
            return
        printer = OpPrinter(module, WRITERS, max_elements=MAX_ELEMENTS)
        for value, printed_name in printer.names.items():
            group, hash, position = printed_name.partition("#")
            identity = self._identities.setdefault(value.op.results[0] if value.op else value, len(self._identities))
            printer.names[value] = f"{group}{ID_DELIMITER}{identity}{ID_DELIMITER}{hash}{position}"
        text = printer.format_statement(module)
        self.texts.append((name, None if text == self._latest else text))
        self._latest = text
