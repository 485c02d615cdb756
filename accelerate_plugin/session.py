"""What DeMo keeps for one ``Accelerator``."""

from typing import Any

from lightning_demo.options import DeMoOptions
from lightning_demo.savings import ClosingReport, Savings

_ATTRIBUTE = "_demo_session"


class Session:
    def __init__(self, options: DeMoOptions) -> None:
        self.options = options
        self.savings = Savings()
        self.report = ClosingReport(self.savings)
        self.logged_steps = 0.0
        self.last_log_step: int | None = None

    def attach(self, accelerator: Any) -> None:
        setattr(accelerator, _ATTRIBUTE, self)


def session_of(accelerator: Any) -> Session | None:
    return getattr(accelerator, _ATTRIBUTE, None)


def require_session(accelerator: Any) -> Session:
    session: Session = getattr(accelerator, _ATTRIBUTE)
    return session
