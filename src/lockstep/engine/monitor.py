"""What watches a wrapper's steps: their timeline, and a record if one is kept."""

from lockstep.comm.channel import Channel
from lockstep.engine.record_feed import RecordFeed
from lockstep.errors import LockstepError, ranks_phrase
from lockstep.params.parameter_set import ParameterSet
from lockstep.record import format
from lockstep.record.model_record import ModelRecord
from lockstep.record.timeline import Lap, Timeline


class Monitor:
    """One serves each wrapper's reducer."""

    def __init__(self, params: ParameterSet, record: ModelRecord | None) -> None:
        self.timeline, self._params = Timeline(), params
        self.feed = None if record is None else RecordFeed(params, record)

    def connect(self, channel: Channel) -> None:
        """Raise unless all ranks record, or none. Only after a control all-reduce."""
        if channel.alone or not (recording := channel.ranks_where(self.feed is not None)):
            return
        if others := sorted(set(range(channel.size)).difference(recording)):
            raise LockstepError(
                f"{format.VARIABLE} is not set on {ranks_phrase(channel.named(others))}, but is on "
                "the others. Set it, or pass --record, on every host."
            )

    def lap(self, channel: Channel, bytes_sent: int, full_share: bool = True) -> Lap | None:
        """End a step's time, and begin the next one's."""
        return self.timeline.lap(channel, self._params.device, bytes_sent, full_share)
