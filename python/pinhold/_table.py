"""Tables of plain text."""


def table(rows: list[tuple[str, ...]], left: tuple[int, ...]) -> str:
    """The columns that are not in `left` are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [
        [(cell.ljust if i in left else cell.rjust)(widths[i]) for i, cell in enumerate(row)]
        for row in rows
    ]
    return "\n".join(f"  {'  '.join(row)}".rstrip() for row in cells)
