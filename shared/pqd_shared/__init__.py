"""The protocol, models and infrastructure that the agent and the coordinator share."""

import os

# Otherwise onnxruntime creates a device id and sends telemetry. It reads this variable at import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
