"""`record`, for patches of other packages. New patches can call `edits.record` instead."""

from mpsshim.recording.events import Event, clear, record, snapshot

__all__ = ["Event", "clear", "record", "snapshot"]
