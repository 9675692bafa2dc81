"""Runs a model through the handlers as the server would, with a pickle at each process boundary."""

import io
import json
import pickle

import msgspec
import numpy as np

from carpool.handlers.batch import BatchHandler, RequestColumns, rejoin
from carpool.handlers.contract import BodyHints, InputLimits
from carpool.handlers.forms import Encoded, ReplyForm
from carpool.handlers.inputs import decoder_for, describe_inputs

NATIVE = ReplyForm()


class _WithoutUserCode(pickle.Unpickler):
    def find_class(self, module, name):
        assert "test" not in module, f"{module}.{name} reached the front"
        return super().find_class(module, name)


def to_front(value):
    return value if isinstance(value, Exception) else _WithoutUserCode(io.BytesIO(pickle.dumps(value))).load()


class Served:
    def __init__(self, model=lambda batch: batch, limits=None, **annotations):
        self.model = model
        self.specs = describe_inputs(annotations)
        self.decoder = decoder_for(self.specs, limits or InputLimits())
        self.handler = BatchHandler(self.specs, annotations)

    def read(self, body, content_type="application/json", many=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.decoder.reader(BodyHints(content_type, many))(body)

    def join(self, *requests, forms=None):
        assert len({request.key for request in requests}) == 1
        forms = forms or [NATIVE] * len(requests)
        columns = ([getattr(request, name) for request in requests] for name in ("data", "rows", "single"))
        return self.handler.join(pickle.loads(pickle.dumps(RequestColumns(*columns, forms))))

    def seen(self, request):
        """What the model's first parameter is for this request alone."""
        return self.join(request).args[0]

    def run(self, *requests, forms=None):
        joined = self.join(*requests, forms=forms)
        result = self.model(*joined.args) if joined.rows else None
        return [to_front(answer) for answer in self.handler.split(joined, result)]

    def run_in_pieces(self, request, size, form=NATIVE):
        parts = []
        for start in range(0, request.rows, size):
            stop = min(start + size, request.rows)
            data = self.decoder.cut(request.data, start, stop)
            piece = msgspec.structs.replace(request, data=data, rows=stop - start)
            parts += self.run(piece, forms=[msgspec.structs.replace(form, part=True)])
            if isinstance(parts[-1], Exception):
                return parts[-1]
        try:
            return rejoin(parts, request.single, form)
        except ValueError as error:
            return error


def comparable(answer):
    """Equal only for answers that are alike in every digit, dtype and shape."""
    if isinstance(answer, Encoded):
        return answer.content_type, answer.body
    if isinstance(answer, dict):
        return [(name, comparable(value)) for name, value in answer.items()]
    if isinstance(answer, np.ndarray):
        return str(answer.dtype), answer.shape, repr(answer.tolist())
    return repr(answer)


def form_body(*fields):
    """A multipart body and its Content-Type, from (name, data, extra headers) triples."""
    body = b"".join(
        b'--cut\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
        % (name.encode(), extra.encode(), data)
        for name, data, extra in fields
    )
    return body + b"--cut--\r\n", "multipart/form-data; boundary=cut"


def npy_bytes(array, **options):
    stream = io.BytesIO()
    np.save(stream, array, **options)
    return stream.getvalue()
