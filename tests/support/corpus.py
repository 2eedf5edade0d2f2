"""Where the real model files are. docs/corpus.md says where they come from."""

import os
from pathlib import Path

FOLDER = Path(os.environ.get("NETKILN_CORPUS") or Path(__file__).parents[3] / "shared" / "corpus")
DL4J, BIGDL = FOLDER.absolute() / "dl4j", FOLDER.absolute() / "bigdl"
MISSING = f"The real model files are not in {FOLDER}. See docs/corpus.md."
