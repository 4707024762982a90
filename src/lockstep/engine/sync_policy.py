"""Whether a backward syncs."""

import weakref
from collections.abc import Collection


class SyncPolicy:
    """The user's switches, and the forwards whose graphs are alive."""

    def __init__(self) -> None:
        self.enabled = True  # Off inside no_sync().
        self.forced = False  # On inside force_sync().
        self.forced_once = False  # On until the next backward has synced.
        self.local_forwards: weakref.WeakSet[object] = weakref.WeakSet()  # Made under no_sync().
        # Those that may still go backward. An optimizer's step makes them all useless.
        self.pending_forwards: weakref.WeakSet[object] = weakref.WeakSet()

    def syncs(self, reached: Collection[bool], final: bool) -> bool:
        """Whether a backward is certain to sync.

        Args:
            reached: For the forwards whose outputs it has reached, whether they ask for a sync.
            final: Whether it has ended, and so will reach no more.
        """
        if self.forced or self.forced_once:
            return True
        if not self.enabled:
            return False
        return True in reached if reached else final or not self.local_forwards
