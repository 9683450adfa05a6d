"""The ONNX format, on ONNX Runtime and its quantizer."""
