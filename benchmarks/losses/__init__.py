"""The parts of benchmarks/loss.py."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
