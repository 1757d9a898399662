"""After a restart of the operator, every pod knocks at once."""

import asyncio
import socket
from contextlib import ExitStack

import uvloop
from aiohttp import web

from reslice.protocol import Report
from reslice_operator.control.channel.mailbox import Mailbox
from reslice_operator.control.listener import serving
from reslice_sandbox.processes import free_port


def test_a_queue_of_connections_takes_few_turns_of_the_loop():
    async def turns_to_answer(count):
        answered, turns, port = [], 0, free_port()

        async def answer(request):
            answered.append(request)
            return web.Response()

        application = web.Application()
        application.router.add_get("/", answer)
        async with serving(application, "127.0.0.1", port):
            with ExitStack() as stack:
                for _ in range(count):
                    pod = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                    pod.sendall(b"GET / HTTP/1.1\r\nHost: operator\r\n\r\n")
                while len(answered) < count:
                    turns += 1
                    await asyncio.sleep(0)
        return turns

    assert uvloop.run(turns_to_answer(120)) < 60


def test_silence_counts_from_when_the_last_pod_got_through_but_a_new_pod_does_not_put_it_off():
    mailbox = Mailbox("secret", lambda: None, now=0)
    for second in range(1, 50):
        mailbox.receive("quick", Report(job="uid", epoch=3, sequence=second), second)
        if second == 25:
            mailbox.receive("queued", Report(job="uid", epoch=3), second)
        if second == 40:
            mailbox.receive("new", Report(job="uid"), second)
    assert mailbox.listening_since == 25
