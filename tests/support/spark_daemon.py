"""Spark's own daemon, but with the imports done once, before it forks its Python workers."""

import gc
import importlib
import sys

if __name__ == "__main__":
    # The installed pyspark has bytecode. Spark's archives have none, and each task rereads them.
    sys.path[:] = [x for x in sys.path if not x.endswith((".zip", ".jar"))]
    sys.path_importer_cache.clear()
    gc.disable()
    for name in ("pandas", "torch.distributed", "netkiln.spark", "pyspark.worker"):
        importlib.import_module(name)
    gc.freeze()  # a worker collects garbage after each task
    gc.enable()
    importlib.import_module("pyspark.daemon").manager()
