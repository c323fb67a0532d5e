"""`python -m benchmarks.mock_api SECONDS`: a doctor that takes that long over each of ten turns. It prints its port."""

import asyncio
import socket
import sys

from aiohttp import web

_TOPICS = ("fever", "meals", "light", "injury", "household", "thirst", "urine", "exercise", "sleep")


def doctors_reply(turn: int) -> str:
    move = f"Question: What about {_TOPICS[turn]}?" if turn < len(_TOPICS) else "Diagnosis: gout\nRecommendation: Rest."
    return f"<think>I need to know more.</think><answer>{move}</answer>"


async def _complete(request: web.Request) -> web.Response:
    turn = len((await request.json())["messages"]) // 2 - 1
    await asyncio.sleep(float(sys.argv[1]))
    message = {"role": "assistant", "content": doctors_reply(turn)}
    return web.json_response({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", _complete)
    listening = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listening.getsockname()[1], flush=True)
    web.run_app(app, sock=listening, print=None, access_log=None)
