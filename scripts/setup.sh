# Sourced by the other scripts: activates $VENV (.venv by default), with the checkout installed in it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}
[ -x "$VENV/bin/pip" ] || python3 -m venv "$VENV"
source "$VENV/bin/activate"
# The torch that the figures come from, unless the environment already has one.
pip show --quiet torch 2>/dev/null || pip install --quiet torch==2.13.0
pip install --quiet --editable '.[test]'
