"""The states of an HTTP/1.1 connection, and every change between them.

Requests on a connection are answered one at a time, in order. The scanner reads them while each is an
ordinary inference request that comes after the last answer. Anything else hands the stream over to the full
parser, with whatever the scanner had gathered, and the scanner has it back once the parser has caught up.
"""

from typing import Final, Literal

State = Literal[
    "idle", "gathering", "answering", "parsing", "parsing ahead", "deaf", "deaf and answering", "closed"
]

IDLE: Final = "idle"  # Between requests. The next bytes go to the scanner.
GATHERING: Final = "gathering"  # The scanner has taken a head, and its body is still coming.
ANSWERING: Final = "answering"  # A scanned request is being served, and nothing has happened since.
PARSING: Final = "parsing"  # The full parser has the stream, and no request is being served.
PARSING_AHEAD: Final = "parsing ahead"  # A request is being served, and the full parser reads on.
DEAF: Final = "deaf"  # The stream cannot be followed further. What came before is still answered.
DEAF_AND_ANSWERING: Final = "deaf and answering"
CLOSED: Final = "closed"  # Nothing more is answered, though the socket may linger until the client has read.

# Each event maps the states in which it can happen to the states that follow. Any other is a bug.
Event = dict[State, State]

HEAD_SCANNED: Event = {IDLE: GATHERING, GATHERING: GATHERING}
REQUEST_SCANNED: Event = {IDLE: ANSWERING, GATHERING: ANSWERING}
HANDED_OVER: Event = {IDLE: PARSING, GATHERING: PARSING, ANSWERING: PARSING_AHEAD}
ANSWER_BEGUN: Event = {PARSING: PARSING_AHEAD, DEAF: DEAF_AND_ANSWERING}
ANSWERED: Event = {ANSWERING: IDLE, PARSING_AHEAD: PARSING, DEAF_AND_ANSWERING: DEAF, CLOSED: CLOSED}
CAUGHT_UP: Event = {PARSING: IDLE}
GAVE_UP: Event = {PARSING: DEAF, PARSING_AHEAD: DEAF_AND_ANSWERING}
ENDED: Event = dict.fromkeys(
    [IDLE, GATHERING, ANSWERING, PARSING, PARSING_AHEAD, DEAF, DEAF_AND_ANSWERING, CLOSED], CLOSED
)

BUSY = frozenset({ANSWERING, PARSING_AHEAD, DEAF_AND_ANSWERING})
NOT_LISTENING = frozenset({DEAF, DEAF_AND_ANSWERING, CLOSED})
