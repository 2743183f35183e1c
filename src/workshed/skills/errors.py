"""The error for an invalid skill."""


class SkillError(ValueError):
    """A skill is invalid. The message is for its author, and names the offending entry."""


def quote_name(name: str) -> str:
    """Quote and truncate an entry's name, so that it is safe to print on a terminal."""
    return repr(name if len(name) <= 200 else f"{name[:200]}...")
