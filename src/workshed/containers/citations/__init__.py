"""Which files an answer cites. That follows from snapshots, never only from the model's text.

- `service`: selects the files, and builds the annotations and warnings.
- `links`: finds the links in an answer.
- `extracted_files`: recognizes files that merely came out of an attached archive.
"""
