"""A comparison's Document."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from sdp_profile.compare.comparison import Change, Comparison
from sdp_profile.compare.pairing import Fixed
from sdp_profile.render.colours import COLOURS
from sdp_profile.render.document import Callout, Chart, Document, Panels, Paragraph, Section, Table
from sdp_profile.report.phases import LABELS
from sdp_profile.text.wording import duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEADLINES = {"faster": "Faster.", "slower": "Slower.", "same": "No clear change."}
_PAUSES = {
    "validation_s": ("validation", "validation"),
    "early_recompilation_s": ("compilation", "recompilation in warm-up"),
}
_LEAST_CHARTED = 0.002  # of the step
_LEAST_SIGNED_S = 5e-6  # less reads as 0.00 ms, which has no sign


def comparison_document(comparison: Comparison, before_name: str, after_name: str) -> Document:
    opening = [Paragraph(_verdict(comparison), "verdict"), *map(Paragraph, _explanations(comparison))]
    sections = [
        Section("", opening),
        _steps(comparison),
        _phases(comparison),
        *_moved(comparison),
        *_findings(comparison),
    ]
    sections += _microbatches(comparison)
    return Document(f"{before_name} against {after_name}", "", sections, comparison.notices)


def _verdict(comparison: Comparison) -> str:
    headline = _HEADLINES[comparison.verdict]
    if not any(comparison.pauses_s):
        return f"{headline} {_step(comparison)}"
    change = _change(comparison.total_time)
    unit = "token" if comparison.token_ratio else "sample"
    return f"{headline} With validation and recompilation counted, the time for a {unit} changed by {change}."


def _step(comparison: Comparison) -> str:
    before, after = map(duration, comparison.step_s)
    return f"The step went from {before} to {after}: {_change(comparison.step_time)}."


def _explanations(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    if any(comparison.pauses_s):
        yield _step(comparison)
    if comparison.throughput:
        rates = f"{before.job.throughput:,.1f} to {after.job.throughput:,.1f}"
        yield f"Throughput within steps went from {rates} samples/s: {_change(comparison.throughput)}."
    if comparison.tokens_s:
        rates = f"{before.job.tokens_s:,.0f} to {after.job.tokens_s:,.0f}"
        yield f"Tokens went from {rates} a second: {_change(comparison.tokens_s)}."
    if comparison.token_ratio:
        yield f"A step has {comparison.token_ratio:.2f} times the tokens, so the verdict goes by the time for a token."
    elif comparison.batch_ratio not in (None, 1):
        batches = f"{before.outline.global_batch:,.0f} to {after.outline.global_batch:,.0f}"
        yield f"The global batch went from {batches}, so the verdict goes by the time for a sample."

    moved = [row for row in _rows(comparison) if row.change_s]
    if moved and comparison.verdict != "same":
        most = max(moved, key=lambda row: abs(row.change_s or 0))
        yield f"What moved most is {most.label}, by {_signed(most.change_s)} a step."

    if comparison.promised_s is not None:
        real = f"the real saving is {duration(comparison.saved_s)}"
        if comparison.saved_s < 0:
            real = f"a step takes {duration(-comparison.saved_s)} longer"
        yield f"The findings that were fixed promised {duration(comparison.promised_s)} a step, and {real}."


class _Row(NamedTuple):
    name: str  # of its colour
    label: str
    before_s: float | None
    after_s: float | None
    change_s: float | None


def _rows(comparison: Comparison) -> Iterator[_Row]:
    before, after = comparison.before, comparison.after
    for name, change_s in comparison.phases_s.items():
        yield _Row(name, LABELS[name], before.phase_s(name), after.phase_s(name), change_s)
    if not any(comparison.pauses_s):
        return
    for name, (colour, label) in _PAUSES.items():
        before_s, after_s = getattr(before.job.pauses, name), getattr(after.job.pauses, name)
        if before_s or after_s:
            yield _Row(colour, label, before_s, after_s, after_s - before_s)


def _phases(comparison: Comparison) -> Section:
    rows = [
        [row.label, duration(row.before_s), duration(row.after_s), _signed(row.change_s)] for row in _rows(comparison)
    ]
    footnote = "Time outside the step is spread over the steps." if any(comparison.pauses_s) else ""
    table = Table(["phase", "before", "after", "change"], rows, footnote)
    return Section("A step, by phase", [Panels(partial(_phase_charts, comparison)), table])


def _phase_charts(comparison: Comparison) -> list["Figure"]:
    from sdp_profile.render.bar_chart import Part, time_bars

    rows = list(_rows(comparison))
    before = [Part(row.label, COLOURS[row.name], row.before_s or 0.0) for row in rows]
    after = [Part(row.label, COLOURS[row.name], row.after_s or 0.0) for row in rows]
    least_s = _LEAST_CHARTED * max(comparison.total_s)
    changes = [(row.label, row.change_s) for row in rows if row.change_s and abs(row.change_s) > least_s]
    return [time_bars([("before", before), ("after", after)], "a step"), *_change_chart(changes)]


def _change_chart(changes_s: list[tuple[str, float]]) -> list["Figure"]:
    from sdp_profile.render.bar_chart import Part, time_bars

    rows = []
    for name, change_s in sorted(changes_s, key=lambda change: -abs(change[1])):
        label, colour = ("longer", COLOURS["peer_wait"]) if change_s > 0 else ("shorter", COLOURS["communication"])
        rows.append((name, [Part(label, colour, change_s)]))
    return [time_bars(rows, "change in a step", lambda seconds: f"by {duration(abs(seconds))}")] if rows else []


def _steps(comparison: Comparison) -> Section:
    def draw() -> "Figure":
        from sdp_profile.compare.charts import steps_chart

        before, after = comparison.before.job.grid, comparison.after.job.grid
        assert before is not None and after is not None
        return steps_chart(before, after)

    return Section("Step time", [Chart(draw, "A line is the mean, and its band reaches up to the longest step.")])


def _moved(comparison: Comparison) -> Iterator[Section]:
    if comparison.moved is None:
        return
    for noun, found in (("operator", comparison.moved.operators), ("module", comparison.moved.modules)):
        rows = [[one.name, duration(one.first_s), duration(one.second_s), _signed(one.change_s)] for one in found or ()]
        if rows:
            table = Table([noun, "before", "after", "change"], rows, "For a step, from the few that were profiled.")
            changes = [(one.name, one.change_s) for one in found or ()]
            yield Section(f"{noun.capitalize()}s that moved", [Panels(partial(_change_chart, changes)), table])


def _findings(comparison: Comparison) -> Iterator[Section]:
    paired = comparison.findings
    remainders = [fixed.remainder for fixed in paired.fixed]
    unfixed = [finding for finding in paired.remaining if finding not in remainders]
    groups = {
        "Findings that are gone": [_with_promise(fixed) for fixed in paired.fixed if fixed.remainder is None],
        "Findings that are mostly fixed": [_with_promise(fixed) for fixed in paired.fixed if fixed.remainder],
        "New findings": [Callout(finding.severity, finding.summary) for finding in paired.new],
        "Findings that remain": [Callout(finding.severity, finding.summary) for finding in unfixed],
    }
    for title, callouts in groups.items():
        if callouts:
            yield Section(title, callouts)


def _microbatches(comparison: Comparison) -> Iterator[Section]:
    rows = [
        [str(point.microbatches), point.basis, duration(point.step_time_s), f"{point.activations:.2g}"]
        for point in comparison.microbatches
    ]
    if rows:
        note = "The two runs show what a micro-batch costs whatever its size. Activations are against the later run's."
        yield Section(
            "Other numbers of micro-batches", [Table(["count", "basis", "step", "activations"], rows, note, 2)]
        )


def _with_promise(fixed: Fixed) -> Callout:
    finding, promise = fixed.finding, ""
    if finding.saving_s is not None:
        promise = f"promised {duration(finding.saving_s)} a step"
    if fixed.remainder is not None:
        promise += f", with {duration(fixed.remainder.saving_s)} still to gain"
    return Callout(finding.severity, finding.summary, promise)


def _change(change: Change) -> str:
    if change.range is None:
        return f"{change.change:+.1%}, from too few steps to give a range"
    low, high = change.range
    return f"{change.change:+.1%} (95% range {low:+.1%} to {high:+.1%})"


def _signed(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if abs(seconds) < _LEAST_SIGNED_S:
        return "0 ms"
    sign = "+" if seconds > 0 else "-"
    return sign + duration(abs(seconds))
