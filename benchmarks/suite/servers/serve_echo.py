"""A bare grpc.aio server that sends each message back unread: what grpcio itself costs."""

import grpc
import shared_model as shared
import uvloop


async def echo(message: bytes, context: grpc.aio.ServicerContext) -> bytes:
    return message


async def serve() -> None:
    methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(echo)}
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)
    server = grpc.aio.server(handlers=[service])
    server.add_insecure_port(f"{shared.HOST}:{shared.PORT}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve())
