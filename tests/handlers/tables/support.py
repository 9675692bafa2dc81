import json
import pickle
from typing import Annotated

import pandas as pd
from pandas.testing import assert_frame_equal

from carpool.handlers.contract import BodyHints, InputLimits
from carpool.handlers.tables import kind
from carpool.handlers.tables.schema import Columns
from carpool.handlers.tables.writing import records


class Handler:
    """A decoder and its joiner, with the pickling that lies between them."""

    def __init__(self, columns=None, base=pd.DataFrame, **limits):
        annotation = base if columns is None else Annotated[base, Columns(columns)]
        spec = kind.describe("rows", annotation)
        self.decoder = kind.decoder(spec, InputLimits(**limits))
        self.joiner = kind.joiner(spec, annotation)

    def decode(self, body, content_type="application/json", orient=None):
        if not isinstance(body, bytes):
            body = (json.dumps(body) if content_type == "application/json" else body).encode()
        return self.decoder.reader(BodyHints(content_type, orient=orient))(body)

    def join(self, *decoded):
        assert len({one.key for one in decoded}) == 1
        return self.joiner.join(pickle.loads(pickle.dumps([one.data for one in decoded])))

    def read(self, *arguments, **hints):
        return self.join(self.decode(*arguments, **hints))

    def csv(self, body, parameters=""):
        return self.read(body, f"text/csv{parameters}")


def assert_same(found, expected):
    assert_frame_equal(found, expected, check_exact=True)
    assert repr(records(found)) == repr(records(expected))  # Tells 1 from 1.0 and True in object columns.


def column(frame, name="a"):
    return [row[name] for row in records(frame)]
