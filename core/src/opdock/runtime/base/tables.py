"""Tables as plain text."""

import io
from collections.abc import Iterable, Sequence


def render_table(headers: Sequence[str], rows: Iterable[Sequence[str]], width: int = 1000) -> str:
    # Imported here, because rich would double the time that `import opdock` takes.
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(
        *(Column(header, overflow="fold") for header in headers), box=box.MARKDOWN, show_edge=False, pad_edge=False
    )
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=width, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
