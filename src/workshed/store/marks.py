"""The two-step rule of retention: a row is marked first, and deleted only once it has been marked for a grace period.

So neither a wrong clock nor an old backup deletes anything at once.
"""

from sqlalchemy import ColumnElement, Table, Update, bindparam, case, func, literal, update

DAY_SECONDS = 86400
MAX_GRACE_SECONDS = 7 * DAY_SECONDS
# No sweep ran when an older mark fell due, as after a clock jump or a restore, so its grace period starts again.
MAX_MARK_AGE_SECONDS = 2 * MAX_GRACE_SECONDS
# A use of an unmarked row is recorded at most this often.
USE_INTERVAL_SECONDS = 3600


class MarkRule:
    """SQL conditions on a row that is retained for `period_seconds` after `used_at`, evaluated at the time `now`.

    A sweep sets `marked_at` to NULL where `needs_unmark`, sets it to `now` where `needs_mark`, and deletes where
    `is_due`. A use only has to raise `used_at`, which invalidates the mark.
    """

    def __init__(
        self,
        marked_at: ColumnElement[int],
        used_at: ColumnElement[int],
        period_seconds: ColumnElement[int] | int,
        now: int,
    ) -> None:
        period = literal(period_seconds) if isinstance(period_seconds, int) else period_seconds
        grace = case((period < MAX_GRACE_SECONDS, period), else_=MAX_GRACE_SECONDS)
        self.is_nearly_due = used_at <= now - period + grace
        is_current = marked_at.between(now - MAX_MARK_AGE_SECONDS, now) & (used_at <= marked_at)
        self.is_marked = marked_at.is_not(None) & is_current & self.is_nearly_due
        self.needs_mark = self.is_nearly_due & (marked_at.is_(None) | ~is_current)
        self.needs_unmark = marked_at.is_not(None) & ~self.is_nearly_due
        self.is_due = self.is_marked & (marked_at <= now - grace) & (used_at <= now - period)


def select_last_use(table: Table) -> ColumnElement[int]:
    """Return the expression for a row's last use, in a table whose `used_at` is NULL until the first use."""
    return func.coalesce(table.c.used_at, table.c.created_at)


def build_use_update(table: Table) -> Update:
    """Return the statement that records a use of the row `key` at the time `now`, and clears its mark."""
    now = bindparam("now", type_=table.c.used_at.type)
    is_outdated = table.c.marked_at.is_not(None) | (select_last_use(table) < now - USE_INTERVAL_SECONDS)
    return update(table).where(table.c.id == bindparam("key"), is_outdated).values(used_at=now, marked_at=None)
