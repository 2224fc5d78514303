"""Where learners' notebooks find `labkit.workloads.encoders`."""

from labkit.workloads.encoders import Encoder, encoder_parameters, native_encode

__all__ = ["Encoder", "encoder_parameters", "native_encode"]
