"""Builders of skills for tests."""

import base64
import io
import zipfile


def build_manifest(name="stamp", description="Stamps things.", body="Run scripts/stamp.sh."):
    return f"---\nname: {name}\ndescription: {description}\n---\n{body}\n".encode()


def build_zip(files, method=zipfile.ZIP_DEFLATED):
    """Return a zip of `files`, whose keys are names or `ZipInfo` objects."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in files.items():
            # A fixed date, so that the same files give the same bytes.
            archive.writestr(zipfile.ZipInfo(name) if isinstance(name, str) else name, content, method)
    return buffer.getvalue()


def build_skill_zip(name="stamp", description="Stamps things.", **files):
    return build_zip(
        {"top/SKILL.md": build_manifest(name, description)} | {f"top/{path}": data for path, data in files.items()}
    )


def build_inline_skill(name="stamp", description="Stamps things.", archive=None):
    data = base64.b64encode(archive or build_skill_zip(name, description)).decode()
    source = {"type": "base64", "media_type": "application/zip", "data": data}
    return {"type": "inline", "name": name, "description": description, "source": source}


def build_skill_reference(skill, **version):
    return {"type": "skill_reference", "skill_id": skill.id, **version}
