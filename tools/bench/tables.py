"""Results as Markdown tables, which a terminal shows just as well."""

from collections.abc import Sequence

from .results import DRIVERS, OURS, Result, Run


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.3f}"


def table(heading: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Leaves out empty columns. Those after the first `text_columns` are aligned right."""
    columns = []
    for index, (title, *cells) in enumerate(zip(heading, *rows, strict=True)):
        if any(cells):
            width = max(map(len, [title, *cells]))
            pad, end = (str.ljust, "-") if index < text_columns else (str.rjust, ":")
            columns.append([pad(cell, width) for cell in (title, end.rjust(width, "-"), *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _figures(results: Sequence[Result]) -> str:
    named = (driver for result in results for driver in result.readings)
    drivers = list(dict.fromkeys([*(result.ours for result in results), *DRIVERS, *named]))

    def cells(result: Result) -> list[str]:
        values = {driver: reading.value for driver, reading in result.readings.items()}
        ratio = result.ratio() if result.target.ratio or result.ours != OURS else None
        return [
            *(result.name, result.unit, *(number(values.get(driver)) for driver in drivers)),
            *(f"{ratio:.2f}x" if ratio else "", str(result.target), result.verdict()),
        ]

    heading = ["row", "unit", *drivers, "ratio", "target", "verdict"]
    return table(heading, [cells(result) for result in results], text_columns=2)


def _events(results: Sequence[Result]) -> str:
    counted = [
        (result.name, driver, reading.events)
        for result in results
        for driver, reading in result.readings.items()
        if reading.events
    ]
    names = list(dict.fromkeys(name for *_, events in counted for name in events))
    rows = [
        [row, driver, *(number(events.get(name)) for name in names)]
        for row, driver, events in counted
    ]
    unit = "wire packet" if results[0].ours == OURS else "operation"
    return table([f"per {unit}", "driver", *names], rows, text_columns=2)


def report(run: Run) -> str:
    parts = [run.environment]
    for section in dict.fromkeys(result.section for result in run.results):
        results = [result for result in run.results if result.section == section]
        parts += [f"### {section}", _figures(results), _events(results)]
    return "\n\n".join(filter(None, parts))
