"""`python -m benchmarks.mock_api SECONDS`: a doctor that takes that long over each of ten turns. It prints its port.

With `as_asked` in place of the seconds, it takes as long as each request's first message says. Asked for the
model `judge`, it finds every criterion met.
"""

import asyncio
import socket
import sys

from aiohttp import web

_TOPICS = ("fever", "meals", "light", "injury", "household", "thirst", "urine", "exercise", "sleep")
_VERDICT = '{"explanation": "The reply does so.", "criteria_met": true}'


def doctors_reply(turn: int) -> str:
    move = f"Question: What about {_TOPICS[turn]}?" if turn < len(_TOPICS) else "Diagnosis: gout\nRecommendation: Rest."
    return f"<think>I need to know more.</think><answer>{move}</answer>"


async def _complete(request: web.Request) -> web.Response:
    body = await request.json()
    messages = body["messages"]
    await asyncio.sleep(float(messages[0]["content"] if sys.argv[1] == "as_asked" else sys.argv[1]))
    content = _VERDICT if body["model"] == "judge" else doctors_reply(len(messages) // 2 - 1)
    message = {"role": "assistant", "content": content}
    return web.json_response({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", _complete)
    listening = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listening.getsockname()[1], flush=True)
    web.run_app(app, sock=listening, print=None, access_log=None)
