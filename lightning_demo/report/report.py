"""What a run cost and saved, in bytes, time and money: the figures, the opening sentence and the table."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime

from lightning_demo.distributed.traffic import JobFacts
from lightning_demo.sync.link import Link
from lightning_demo.sync.reducers import AllReduce
from lightning_demo.units import show_bandwidth, show_bytes, show_count, show_money, show_seconds

_MOST_LINES = 20  # of the script's collectives, and of workers that left or joined, in the table

Totals = Mapping[str, float]


@dataclass
class Report:
    title: str
    workers: int
    totals: Totals
    facts: JobFacts
    script_lines: Mapping[str, Totals] = field(default_factory=dict)
    resumed_at: int = 0  # the steps in the totals that came from a checkpoint
    history: Sequence[Mapping[str, float]] = ()
    validation: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    ended_on: date = field(default_factory=date.today)

    def savings(self, with_script: bool = False) -> float:
        theirs = self.totals["script_bytes"] * with_script
        sent = self.totals["sent_bytes"] + theirs
        return (self.totals["ddp_bytes"] + theirs) / sent if sent else 1.0

    def bytes_saved(self) -> float:
        """By all workers together."""
        return self.workers * (self.totals["ddp_bytes"] - self.totals["sent_bytes"])

    def step_seconds(self) -> dict[str, float]:
        """Where an average step's time went."""
        totals, steps = self.totals, self.totals["steps"]
        known = {name: totals[f"{name}_seconds"] / steps for name in ("compress", "wait", "script")}
        whole = totals["elapsed_seconds"] / max(totals["timed_steps"], 1)
        return {"model": max(whole - sum(known.values()), 0), **known}

    def cost_of(self, seconds: float) -> float:
        return seconds / 3600 * self.facts.nodes * (self.facts.price or 0)

    def estimate(self) -> dict[str, float] | None:
        """Against DDP for as many steps. It is negative where DDP would have been faster."""
        if self.facts.link is None or self.workers == 1 or not self.totals["timed_steps"]:
            return None
        link, step, steps = Link(*self.facts.link), self.step_seconds(), self.totals["steps"]
        gradient_bytes = self.totals["ddp_bytes"] / steps / AllReduce.cost(1, self.workers).sent_bytes
        ddp_waits = link.ddp_waits(gradient_bytes, self.workers, step["model"])
        saved = steps * (ddp_waits - step["wait"] - step["compress"])
        money = {} if self.facts.price is None else {"money_saved": self.cost_of(saved)}
        return {"ddp_wait_seconds_a_step": ddp_waits, "seconds_saved": saved, **money}

    def summary(self) -> str:
        """One sentence, for a reader who knows nothing of the methods."""
        facts = self.facts
        size = f" ({show_count(facts.parameters)} parameters)" if facts.parameters else ""
        nodes = f"{facts.nodes} node{'s' * (facts.nodes > 1)}"
        opening = f"In training {facts.model or 'the model'}{size} on {nodes} {self._dates()}, {self.title}"
        if self.workers == 1:
            return f"{opening} had a single worker, so nothing crossed a network and nothing was saved."
        estimate, amounts = self.estimate() or {}, []
        if estimate:
            amounts.append((estimate["seconds_saved"], f"about {show_seconds(abs(estimate['seconds_saved']))}"))
        if "money_saved" in estimate:
            amounts.append((estimate["money_saved"], f"{show_money(abs(estimate['money_saved']))} in node costs"))
        amounts.append((self.bytes_saved(), f"{show_bytes(abs(self.bytes_saved()))} of network traffic"))
        saved = [text for amount, text in amounts if amount >= 0]
        lost = [text for amount, text in amounts if amount < 0]
        clauses = [f"{verb} {_listed(texts)}" for verb, texts in (("saved", saved), ("lost", lost)) if texts]
        return f"{opening} {', but '.join(clauses)}, compared with standard data-parallel training (DDP)."

    def basis_of_estimate(self) -> str:
        if self.facts.link is None or self.estimate() is None:
            return ""
        bandwidth, latency = self.facts.link
        basis = (
            f"DDP was not run. Its time is estimated for as many steps, on a link measured at"
            f" {show_bandwidth(bandwidth)} with a round trip of {show_seconds(latency)}."
        )
        return basis + " That rate is rough, as it was timed on too little data." * self.facts.is_link_rough

    def table(self) -> str:
        rows = [f"{label:<42}{total:>11}{each:>11}".rstrip() for label, total, each in self.rows()]
        rule = "-" * len(rows[0])
        lines = [rows[0], rule, *rows[1:], rule]
        if self.totals["packet_bytes"]:
            payload = self.totals["bf16_bytes"] / self.totals["packet_bytes"]
            lines.append(f"The papers' payload ratio (bf16 gradient / one packet): {payload:.1f}x")
        lines += filter(None, [self.basis_of_estimate()])
        if self.facts.events:
            heading, *events = self.event_rows()
            shown = [heading, *events[-_MOST_LINES:]]
            lines += ["", *(f"{time:<20}{step:>9}{workers:>9}  {what}" for what, time, step, workers in shown)]
        if self.script_lines:
            script = self.script_rows()[:_MOST_LINES]
            lines += ["", *(f"{count:>7}{size:>11}{time:>11}  {line}" for line, count, size, time in script)]
        return "\n".join(lines)

    def rows(self) -> list[tuple[str, str, str]]:
        totals, steps, workers = self.totals, int(self.totals["steps"]), self.workers

        def row(
            label: str, name: str, show: Callable[[float], str], always: bool = False
        ) -> list[tuple[str, str, str]]:
            return [(label, show(totals[name]), show(totals[name] / steps))] if always or totals[name] else []

        rows = [
            (f"{self.title}: {steps} steps, {workers} worker{'s' * (workers > 1)}, for each", "total", "a step"),
            *row("sent", "sent_bytes", show_bytes, always=True),
            *row("received", "received_bytes", show_bytes, always=True),
            *row("DDP would send", "ddp_bytes", show_bytes, always=True),
            *row("within a node, each rank sent", "node_bytes", show_bytes),
            *row("computing", "compress_seconds", show_seconds),
            *row("waiting", "wait_seconds", show_seconds, always=True),
            ("savings (DDP's bytes / ours)", f"{self.savings():.1f}x", ""),
            *row("the script's own collectives", "script_collectives", show_count),
            *row("  they sent", "script_bytes", show_bytes),
            *row("  they took", "script_seconds", show_seconds),
        ]
        if totals["script_bytes"]:
            rows.append(("savings, counting the script's bytes", f"{self.savings(with_script=True):.1f}x", ""))
        if self.facts.events:
            left = sum(bool(event.why) for event in self.facts.events)
            rows += [("workers that left", str(left), ""), ("  and joined", str(len(self.facts.events) - left), "")]
        estimate = self.estimate()
        if estimate is not None:
            verb, seconds = "saved" if estimate["seconds_saved"] >= 0 else "lost", abs(estimate["seconds_saved"])
            rows.append((f"time {verb} against DDP (estimate)", show_seconds(seconds), show_seconds(seconds / steps)))
            if "money_saved" in estimate:
                rows.append((f"money {verb} (estimate)", show_money(abs(estimate["money_saved"])), ""))
        return rows

    def event_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("Who left or joined", "time", "step", "workers")]
        for event in self.facts.events:
            what = f"{event.who} left, as {event.why}" if event.why else f"{event.who} joined"
            time = f"{datetime.fromtimestamp(event.time):%Y-%m-%d %H:%M:%S}"
            rows.append((what, time, str(event.step), str(event.workers)))
        return rows

    def script_rows(self) -> list[tuple[str, ...]]:
        by_time = sorted(self.script_lines.items(), key=lambda item: -item[1]["script_seconds"])
        rows = [
            (
                line,
                f"{each['script_collectives']:.0f}",
                show_bytes(each["script_bytes"]),
                show_seconds(each["script_seconds"]),
            )
            for line, each in by_time
        ]
        return [("The script's collectives on the slow link", "calls", "sent", "took"), *rows]

    def _dates(self) -> str:
        """A checkpoint does not say when its run began."""
        end = _show_date(self.ended_on)
        if self.resumed_at or self.facts.started_at is None:
            return f"up to {end}"
        start = _show_date(date.fromtimestamp(self.facts.started_at))
        return f"on {end}" if start == end else f"from {start} to {end}"


def _show_date(day: date) -> str:
    return f"{day.day} {day:%B %Y}"


def _listed(texts: Sequence[str]) -> str:
    return texts[0] if len(texts) == 1 else f"{', '.join(texts[:-1])} and {texts[-1]}"
