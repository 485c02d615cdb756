"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status:<5} {self.subject:<18} {self.detail}"


def verdict(subject: str, failure: str, success: str) -> Finding:
    return Finding("FAIL", subject, failure) if failure else Finding("ok", subject, success)
