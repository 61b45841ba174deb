"""An overview for the terminal. Everything is a `Text`, because rich would read a plain string as markup."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from averager.monitor.overview import Overview, RunOverview
from averager.monitor.tables import Cell, Section


def render(overview: Overview) -> Group:
    return Group(
        Text(overview.headline, "bold" if overview.has_leader else "bold red"),
        *(Text(trouble, "yellow") for trouble in overview.troubles),
        *([] if overview.runs else [Text(f"No trainers yet. Join with {overview.how_to_join}")]),
        *(part for run in overview.runs.values() for part in _run(run)),
        *(part for section in overview.sections for part in _section(section)),
    )


def _run(run: RunOverview) -> Iterator[RenderableType]:
    yield Text()
    yield Text(run.title, "bold underline")
    table = Table.grid(padding=(0, 2))
    for style in "dim", "bold", "":
        table.add_column(style=style, overflow="fold")
    for answer in run.answers:
        table.add_row(Text(answer.topic), Text(answer.text, "yellow" if answer.alarming else ""), Text(answer.detail))
    yield table
    if run.other_metrics:
        yield Text(f"Also logged: {', '.join(f'{name} {value}' for name, value in run.other_metrics.items())}")
    yield from (part for section in run.sections if section.rows for part in _section(section))


def _section(section: Section) -> Iterator[RenderableType]:
    yield Text()
    yield Text.assemble((section.title, "bold"), f": {section.summary}")
    if section.rows:
        yield _table(section)
    yield from (Text(note, "yellow") for note in section.notes)


def _table(section: Section) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for column in section.columns:
        table.add_column(column.title, justify="right" if column.numeric else "left", overflow="fold")
    for row in section.rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(cell: Cell) -> Text:
    return Text.assemble((cell.text, "bold yellow" if cell.alarming else ""), (cell.tag and f" ({cell.tag})", "cyan"))
