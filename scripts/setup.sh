# Sourced by the other scripts: activates $VENV (.venv by default), with the checkout installed in it.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-.venv}
[ -x "$VENV/bin/pip" ] || python3 -m venv "$VENV"
source "$VENV/bin/activate"
# Python then compiles the modules that are imported, once. pip would compile all, which is three times as many.
unset PYTHONDONTWRITEBYTECODE

# An editable install only goes stale when the checkout moves or one of these files changes.
EXTRAS=${EXTRAS-test,optimizers}
checksum=$({ pwd; cat pyproject.toml _lightning_demo_hook.py lightning_demo_hook.pth; } | cksum)
if ! grep -qs "^$checksum $EXTRAS" "$VENV/.installed"; then
    # The torch that the figures come from, unless the environment already has one.
    pip show --quiet torch 2>/dev/null || pip install --quiet --no-compile torch==2.13.0
    pip install --quiet --no-compile --editable ".${EXTRAS:+[$EXTRAS]}"
    echo "$checksum $EXTRAS" >"$VENV/.installed"
fi
