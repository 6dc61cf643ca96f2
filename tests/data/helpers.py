import io

import openpyxl

from tapp_dspy.data.tables.cells import format_cell


def read_texts(table):
    return [[format_cell(cell) for cell in row] for row in table.read_cells()]


def build_workbook(**sheets):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()
