"""What the editor has asked for."""

import dataclasses


@dataclasses.dataclass
class Options:
    stop_at_trace_time: bool = False
    nan: bool = False
    backward: bool = False
    stdout: tuple[int, int] | None = None
    """The device and inode of the pipe that leads to the Debug Console, if one does."""


options = Options()
