"""PyTorch modules as models, by way of the ONNX importer."""
