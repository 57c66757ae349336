"""Reconcile a call's stored plan with the plan that the current version of its tool gives."""

from dataclasses import replace

from .records import CallPlan


def merge_plans(stored: CallPlan, current: CallPlan) -> CallPlan:
    """Fail closed: approval is ORed, and whatever permits a repeat or a background run is ANDed."""
    return replace(
        current,
        requires_approval=stored.requires_approval or current.requires_approval,
        is_external=stored.is_external or current.is_external,  # The caller may already be running it.
        is_retry_safe=stored.is_retry_safe and current.is_retry_safe,
        is_background=stored.is_background and current.is_background,
    )


def find_changed_arguments(stored: CallPlan, current: CallPlan) -> list[str]:
    """Returns the names of the parameters whose values differ from those that were shown."""
    before, after = stored.argument_digests, current.argument_digests
    if before is None or after is None:
        return []
    return [name for name in before | after if before.get(name) != after.get(name)]


def can_start_unchanged(stored: CallPlan, current: CallPlan) -> bool:
    """Whether the state's decision to start the call under `stored` also holds under `current`."""
    return not (
        current.rejection_message
        or current.is_external
        or current.requires_approval > stored.requires_approval
        or current.is_retry_safe < stored.is_retry_safe
        or current.is_delegation != stored.is_delegation
        or find_changed_arguments(stored, current)
    )
