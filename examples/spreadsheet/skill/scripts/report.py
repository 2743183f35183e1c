"""report.py TITLE QUERY: writes the query's rows from /tmp/data.db to /mnt/data/report.xlsx, with a chart."""

import sqlite3
import sys

from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Font, PatternFill

OUTPUT_PATH = "/mnt/data/report.xlsx"
MAX_PRINTED_ROWS = 30


def write_table(sheet, rows):
    for row in rows:
        sheet.append([ILLEGAL_CHARACTERS_RE.sub("", value) if isinstance(value, str) else value for value in row])
    for column in sheet.columns:
        for cell in column:
            if isinstance(cell.value, str):
                # Text that starts with "=" would be a formula. The prefix keeps it text when it is edited, too.
                cell.data_type, cell.quotePrefix = "s", cell.value.startswith(("=", "+", "-", "@"))
            else:
                cell.number_format = "#,##0.00" if isinstance(cell.value, float) else "#,##0"
        column[0].font, column[0].fill = Font(bold=True, color="FFFFFF"), PatternFill("solid", fgColor="1F4E78")
        sheet.column_dimensions[column[0].column_letter].width = min(50, max(len(str(c.value)) for c in column) + 5)
    sheet.freeze_panes = "A2"


def add_chart(sheet, title):
    chart = BarChart()
    chart.title, chart.width = title, 20
    chart.title.overlay = chart.x_axis.delete = chart.y_axis.delete = False
    chart.add_data(Reference(sheet, 2, 1, sheet.max_column, sheet.max_row), titles_from_data=True)
    chart.set_categories(Reference(sheet, 1, 2, 1, sheet.max_row))
    sheet.add_chart(chart, f"A{sheet.max_row + 2}")


def main(title, query):
    try:
        cursor = sqlite3.connect("file:/tmp/data.db?mode=ro", uri=True).execute(query)
        rows = [[column[0] for column in cursor.description], *cursor]
    except sqlite3.Error as error:
        sys.exit(f"The query failed: {error}. Load the data first, and use its own column names.")
    workbook = Workbook()
    workbook.active.title = "Report"
    write_table(workbook.active, rows)
    if len(rows) > 1 and len(rows[0]) > 1:
        add_chart(workbook.active, title)
    workbook.save(OUTPUT_PATH)
    for row in rows[: MAX_PRINTED_ROWS + 1]:
        print(*row, sep=" | ")
    print(f"Wrote {len(rows) - 1} rows to {OUTPUT_PATH}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
