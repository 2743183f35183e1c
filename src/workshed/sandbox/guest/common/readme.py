"""Recognises files that document other files, for the workspace summary and its previews."""

import re


def is_readme(name: str) -> bool:
    return bool(re.fullmatch(r".*(read_?me|dictionary|codebook)[^.]*(\.(md|txt|rst|csv|tsv))?", name.lower()))
