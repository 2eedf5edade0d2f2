"""Running Python in a process of its own."""

import os
import subprocess
import sys
import textwrap


def in_a_process(source, script=None):
    """What it prints, on two native threads. With `script`, it runs from a file of that path."""
    source = textwrap.dedent(source)
    if script:
        script.write_text(source)
    environment = os.environ | {"NETKILN_ENGINE": "native", "NETKILN_THREADS": "2"}
    command = [sys.executable, *([script] if script else ["-c", source])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip()
