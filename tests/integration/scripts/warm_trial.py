"""Runs a script or a module in a warm Python, whose start-up hook ran before there was a trial to act on."""

import runpy
import sys

import _lightning_demo_hook as hook

hook._start_trial()
for name in [name for name in hook._ACTIONS if name in sys.modules]:
    hook._act(name, sys.modules[name])
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__")
else:
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
