"""What the start-up hook adds to every Python program: its .pth line, timed in fresh interpreters."""

import argparse
import statistics
import subprocess
import sys
import sysconfig
from pathlib import Path

SITE = sysconfig.get_path("purelib")
# -S, so that the line has not run yet. `site` would have imported os by then.
PROGRAM = f"""
import os, sys, time
sys.path.append({SITE!r})
began = time.perf_counter()
exec({Path(SITE, "lightning_demo_hook.pth").read_text()!r})
print(time.perf_counter() - began, "_lightning_demo_hook" in sys.modules)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Three runs, to see that it works.")
    count, command = 3 if parser.parse_args().quick else 61, [sys.executable, "-I", "-S", "-c", PROGRAM]
    runs = [subprocess.check_output(command, text=True).split() for _ in range(count)]
    assert all(loaded == "True" for _, loaded in runs)
    print(f"{1000 * statistics.median(float(seconds) for seconds, _ in runs):.2f} ms, the median of {len(runs)}")


if __name__ == "__main__":
    main()
