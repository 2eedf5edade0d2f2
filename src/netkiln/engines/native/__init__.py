"""The native engine: IR to fused, tiled, threaded vector code, through LLVM."""
