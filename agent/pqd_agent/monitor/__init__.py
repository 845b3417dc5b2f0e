"""From sample blocks to events and measurements, without I/O. The entry point is `pipeline.Monitor`."""
