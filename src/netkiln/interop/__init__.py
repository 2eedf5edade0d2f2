"""Files of other libraries: ONNX, Deeplearning4j and BigDL."""
