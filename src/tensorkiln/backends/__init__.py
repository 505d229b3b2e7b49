"""One package per kind of device. Each implements `codegen.backend.Backend`."""
