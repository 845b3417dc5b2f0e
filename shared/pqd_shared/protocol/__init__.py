"""The federation's signed and sealed messages. See docs/reference/protocol.md."""
