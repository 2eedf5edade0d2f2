"""A model as an ONNX file, as docs/onnx-export.md describes it."""
