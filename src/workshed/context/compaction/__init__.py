"""Compaction: one implementation for the token threshold, the trigger item and the `/responses/compact` route.

- `compactor` runs the steps below, as configured by `settings`.
- `blocks` splits the history into indivisible units, and `plan` chooses which of them are retained verbatim.
- `truncation` shrinks blocks without a model. If that is not enough, `summary` has a model summarise them.

The result is a `CompactionState`, which is sealed into one compaction item.
"""
