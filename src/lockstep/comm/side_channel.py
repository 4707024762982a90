"""A control channel for a background thread."""

from lockstep.comm.channel import Channel
from lockstep.comm.clock import Clocks
from lockstep.errors import LockstepError


class SideChannel(Channel):
    """Uses the connections of `main` under another tag, and fails together with it.

    Make it after a control all-reduce. It outlives the process group, which a program may destroy
    while the thread is still at work.
    """

    def __init__(self, main: Channel) -> None:
        vars(self).update(vars(main))
        self._main, self.clocks = main, Clocks()  # Training does not wait when this does.
        if not main.alone:
            self.sockets = main.fresh_sockets()

    def check(self) -> None:
        self._main.check()

    def fail(self, error: LockstepError) -> LockstepError:
        return self._main.fail(error)

    def _check_group(self, what: str | None) -> None:
        pass

    def _diagnose(self, lost: bool, what: str) -> LockstepError:
        error = self._main._diagnose(lost, what)
        self.sockets.close()  # This process may stay, and other ranks may be waiting for it.
        return error
