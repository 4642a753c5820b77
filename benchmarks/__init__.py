"""Measures the kernels against XLA, PyTorch and ONNX Runtime: `python -m benchmarks --help`."""
