"""gRPC's fast path gives what the general way gives, and bursts of calls stay together."""

import asyncio
import random
from collections import Counter
from time import monotonic

import numpy as np
from tritonclient.grpc import service_pb2 as pb

from carpool.config.settings import load_settings
from carpool.handlers.tensors import object_array
from carpool.server.grpc import bursts
from carpool.server.grpc.inferring import Inferring
from carpool.server.grpc.messages import CONTENTS
from carpool.server.service import model_service
from carpool.serving.request import GRPC
from carpool.wire.http import Head
from carpool.wire.v2.tensors import DTYPES, pack_tensor
from tests.serving import write

MODELS = """
    from typing import Annotated
    import numpy as np
    import carpool

    @carpool.model
    def floats(x: Annotated[np.ndarray, carpool.Tensor("float32", (2,))], *, scale: int = 1) -> np.ndarray:
        return x

    @carpool.model
    def anything(x: np.ndarray) -> np.ndarray:
        return x

    @carpool.model
    def pair(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x

    @carpool.model
    def texts(x: list[str]) -> list[str]:
        return x
"""


def random_array(rng, datatype, count):
    if datatype == "BYTES":
        return object_array([rng.choice([b"", b"word", "é".encode(), b"\xff"]) for _ in range(count)])
    if datatype == "BOOL":
        return np.array([rng.random() < 0.5 for _ in range(count)])
    dtype = np.dtype(DTYPES[datatype])
    return np.frombuffer(rng.randbytes(count * dtype.itemsize), dtype)


def random_outline(rng):
    model = rng.choice(["floats", "anything", "anything", "pair", "texts"])
    usual = {"floats": "FP32", "texts": "BYTES"}.get(model)
    datatype = usual if usual and rng.random() < 0.7 else rng.choice([*DTYPES, "BYTES"])
    names = ["x", "y"] if model == "pair" else rng.choice([["x"]] * 9 + [["input0", "input1"]])
    shape = rng.choice([[2], [1, 2], [2, 2], [-1, 2], [2, 1], []])
    return pb.ModelInferRequest(
        model_name=model,
        inputs=[{"name": name, "datatype": datatype, "shape": shape} for name in names],
        outputs=rng.choice([[], [], [{"name": "a"}], [{"name": "a"}, {"name": "b"}]]),
        parameters=rng.choice([{}] * 9 + [{"priority": {"int64_param": 2}}]),
    )


def filled(rng, outline, typed):
    request = pb.ModelInferRequest(id=rng.choice(["", "a", "b" * 256, "c" * 257]))
    request.MergeFrom(outline)
    for tensor in request.inputs:
        count = abs(int(np.prod(tensor.shape))) + rng.choice([0] * 6 + [1, 2])
        if typed and tensor.datatype in CONTENTS:
            stored = "INT32" if tensor.datatype == "INT8" and rng.random() < 0.3 else tensor.datatype
            values = random_array(rng, stored, count).tolist()
            getattr(tensor.contents, CONTENTS[tensor.datatype][0]).extend(values)
        else:
            request.raw_input_contents.append(pack_tensor(random_array(rng, tensor.datatype, count)))
    return request.SerializeToString()


async def outcome(inferring, data, headers, result):
    accepted = inferring.accept(data, Head(GRPC, "", "", headers), monotonic(), 5.0)
    if not accepted.job.rows:
        return None, repr(accepted.awaited.answer.exception())
    accepted.job.cancel()
    one = accepted.job.inference
    decoded, reply = one.decoded, accepted.response(result).SerializeToString()
    return accepted._plan, (one.model, repr(decoded), one.form, one.options, one.parameters, one.state, reply)


def test_the_fast_path_agrees_with_the_general_way(tmp_path):
    async def compare():
        service = model_service(load_settings([str(write(tmp_path, "fast.py", MODELS))], {}), in_process=True)
        rng, taken = random.Random(1), Counter()
        await service.start()
        practised = Inferring(service)
        for _ in range(300):
            outline, typed = random_outline(rng), rng.random() < 0.5
            datatypes = rng.sample([*DTYPES, "BYTES"], 2)
            for _ in range(8):
                data = filled(rng, outline, typed)
                headers = {"x-request-id": "given", "x-priority": rng.choice(["1", "3", "3", "high"])}
                names = rng.choice(["a", "ab"])
                result = {name: random_array(rng, rng.choice(datatypes), 2) for name in names}
                plan, fast = await outcome(practised, data, headers, result)
                assert (None, fast) == await outcome(Inferring(service), data, headers, result)
                if plan is not None:
                    taken[plan.typed, plan.is_packed] += 1
        await service.stop()
        assert len(taken) == 4 and min(taken.values()) > 20, taken

    asyncio.run(compare())


def test_overlapping_calls_go_on_together_and_a_lone_call_is_not_held():
    async def check():
        gate, held, never = bursts.Bursts(), [], monotonic() + 3600
        gate.open_calls = 1
        assert gate.join(never) is None
        for gate.open_calls in (2, 3, 4):
            held.append(gate.join(never))
            for _ in range(bursts.QUIET_TURNS // 2):
                await asyncio.sleep(0)
        assert not any(future.done() for future in held)
        held[0].cancel()
        await held[1]
        assert held[2].done()
        gate.open_calls = 1
        await gate.join(never)  # It finds that the crowd has gone.
        assert gate.join(never) is None

    asyncio.run(check())


def test_an_endless_burst_is_cut_off():
    async def check():
        gate = bursts.Bursts()
        gate.open_calls = 2
        first = gate.join(monotonic() - bursts.LONGEST_SECONDS)
        await asyncio.sleep(0)
        assert first.done()

    asyncio.run(check())
