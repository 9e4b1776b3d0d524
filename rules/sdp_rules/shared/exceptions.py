"""A rank's exception in a line, and where it was raised. A loader's worker sends its traceback as the message."""

import re

from sdp_profile.analysis.rank_states import ErrorNote

_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)
_LIBRARY = re.compile(r"-packages/|/lib/python|/sdp_core/|^<string>")  # the last is generated, as for a dataclass
_SOURCE_PLACE = re.compile(r"\[\S+\.(cc|cpp|h):\d+\] ")  # where in torch's own source it was raised
HEADLINE_LENGTH = 200  # characters


def is_from_worker(error: ErrorNote) -> bool:
    return "\nOriginal Traceback" in error.message


def _is_from_graph(error: ErrorNote) -> bool:
    """TensorFlow then gives a traceback, the cause, and last the graph's nodes in double brackets."""
    return error.message.startswith(("Graph execution error", "{{function_node"))


def own_message(error: ErrorNote) -> str:
    """Without a worker's traceback. Empty if a long one has pushed the message itself out of the trace."""
    if _is_from_graph(error):
        return error.message.partition("[[{{")[0].strip().rpartition("\n")[2].strip()
    if not is_from_worker(error):
        return _SOURCE_PLACE.sub("", error.message).strip()
    _, *messages = re.split(rf"\n[\w.]*{re.escape(error.type)}: ", error.message)
    return str(messages[-1]).strip() if messages else ""


def stack(error: ErrorNote) -> list[str]:
    """Innermost first, so a worker's frames come before those of the loop that waited for it."""
    frames = _FRAME.findall(error.message) if is_from_worker(error) or _is_from_graph(error) else []
    own = [f"{file}:{line} in {function}" for file, line, function in frames if is_users(file)]
    return [*reversed(own), *(line for line in error.stack if not line.endswith((" in reraise", " in error_handler")))]


def headline(error: ErrorNote, length: int = HEADLINE_LENGTH) -> str:
    """Its type, and the start of its message."""
    line = own_message(error).partition("\n")[0]
    if len(line) > length:
        line = f"{line[:length]}..."
    return f"{error.type}: {line}".removesuffix(": ")


def is_users(frame: str) -> bool:
    return not _LIBRARY.search(frame)
