"""PDFs whose cost to parse is out of proportion to their size."""

import io

from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject


def build_pdf(page_content, page_count=1):
    """Return a PDF whose pages all share one compressed content stream."""
    writer, stream = PdfWriter(), StreamObject()
    stream.set_data(b"BT /F1 12 Tf " + page_content + b" ET")
    contents = writer._add_object(stream.flate_encode())
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    fonts = {NameObject("/F1"): DictionaryObject({NameObject(key): NameObject(value) for key, value in font.items()})}
    for _ in range(page_count):
        page = writer.add_blank_page(100, 100)
        page[NameObject("/Contents")] = contents
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): DictionaryObject(fonts)})
    writer.write(output := io.BytesIO())
    return output.getvalue()
