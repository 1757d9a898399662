"""An operator and a host that speak different versions of the protocol."""

import asyncio
import dataclasses
import json
import queue
import threading
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from reslice._host.control.channel import Channel as HostChannel
from reslice._host.settings import Settings
from reslice.protocol import DELETED_HEADER, FINISHED_NOTE, SYNC_PATH, Answer, Deadlines, Directive, Greeting
from reslice_operator.control.certificates import create_certificate
from reslice_operator.control.channel.mailbox import Mailbox
from reslice_operator.control.channel.server import Channel
from reslice_operator.control.listener import serving, tls_context
from tests.support.model import Toy

V1 = json.loads((Path(__file__).parent / "protocol-v1.json").read_text())


def ask(mailbox, hosts, *, deleted=False):
    """The real server's answers to the poll of version 1."""

    async def authenticate(token):
        return token

    async def main():
        channel = Channel(authenticate, mailbox_of=lambda _: mailbox, was_deleted=lambda _: deleted)
        async with TestClient(TestServer(channel.application())) as client:
            headers = [{"Authorization": f"Bearer {host}"} for host in hosts]
            return [await client.post(SYNC_PATH, json=V1["poll"], headers=each) for each in headers]

    return asyncio.run(main())


class Upgraded(Toy):
    other_versions = None

    def observe(self):
        return dataclasses.replace(super().observe(), other_versions=self.other_versions or {})

    def upgrade(self):
        self.restart_operator()
        self.plan()
        self.mailbox = Mailbox("secret", lambda: None, self.now)
        self.mailbox.publish(self.last.directives, Deadlines(heartbeat=0.01))
        answers = ask(self.mailbox, [*(each.pod.uid for each in self.slices.values()), "of another job"])
        self.other_versions = self.mailbox.other_versions
        return answers

    def wait(self, seconds):
        self.now += seconds
        return self.plan()


def test_hosts_of_another_version_are_left_alone_and_the_status_says_what_to_do():
    toy = Upgraded(checkpoint={"directory": "/c"}).start()
    assert [answer.status for answer in toy.upgrade()] == [400] * 4
    assert len(toy.other_versions) == 3
    before = toy.status
    toy.change_node(0, ready="Unknown")
    toy.edit(suspend=True)
    for seconds in (1, 60, 86400):
        status = toy.wait(seconds)
        assert (toy.last.actions, status.slices, status.control) == ((), before.slices, before.control)
    assert "version 1 of Reslice's protocol, and the operator version 2" in status.message
    assert "Delete the job, which checkpoints its last step" in status.message
    assert (toy.condition("Degraded").reason, toy.condition("Degraded").message) == ("OtherVersion", status.message)
    assert [event.reason for event in toy.events].count("OtherVersion") == 1
    assert toy.wait(60) is status


def test_they_are_told_to_checkpoint_and_exit_only_once_the_user_has_deleted_the_job():
    (answer,) = ask(None, ["pod"], deleted=True)
    assert (answer.status, DELETED_HEADER in answer.headers) == (410, True)


def test_their_job_succeeds_when_its_script_has_finished_although_a_spare_is_still_there():
    toy = Upgraded(slices={"min": 1, "max": 1, "spares": 1}).start()
    toy.upgrade()
    assert "no checkpoint directory, so let it finish" in toy.wait(1).message
    toy.kill(0, 0, message=FINISHED_NOTE)
    assert toy.wait(1).phase == "Succeeded"


def test_hosts_of_another_version_that_never_trained_make_way_for_an_edit():
    toy = Upgraded(checkpoint={"directory": "/c"})
    toy.plan(), toy.schedule(), toy.restart_operator()
    greeting = Greeting.model_validate({"report": {"version": 1, "job": "uid"}})
    toy.other_versions, old = {each.pod.uid: greeting for each in toy.slices.values()}, set(toy.slices)
    assert "cannot train. Give the job the SDK of the operator's release" in toy.wait(86400).message
    assert (set(toy.slices), toy.status.restarts) == (old, 0)
    toy.listening_since = toy.now
    toy.edit(snapshot=toy.spec.snapshot.model_copy(update={"every_steps": 5}))
    toy.wait(1), toy.wait(1)
    assert toy.run(3).phase == "Running"
    assert old.isdisjoint(toy.slices)


@pytest.mark.parametrize("status", [200, 400])
def test_a_host_keeps_its_directive_when_an_operator_of_another_version_answers(status, tmp_path):
    directive, polls = Directive(epoch=1, slices=(0,)), queue.Queue()
    ours = Answer(revision="1", directive=directive).model_dump()
    channel, over = None, threading.Event()

    async def answer(request):
        polls.put(None)
        if over.is_set():
            return web.Response(status=410)
        return web.json_response(V1["answer"], status=status) if channel.directive else web.json_response(ours)

    async def main():
        nonlocal channel
        create_certificate(tmp_path, "127.0.0.1")
        (tmp_path / "token").touch()
        application, tls = web.Application(), tls_context(tmp_path / "tls.crt", tmp_path / "tls.key")
        application.router.add_post(SYNC_PATH, answer)
        async with serving(application, "127.0.0.1", 0, tls) as port, asyncio.timeout(60):
            url, ca, changed = f"https://127.0.0.1:{port}", (tmp_path / "ca.crt").read_text(), threading.Event()
            channel = HostChannel(
                Settings(operator_url=url, operator_ca=ca, token_path=tmp_path / "token"), changed.set
            )
            channel.start()
            for _ in range(4):
                await asyncio.to_thread(polls.get, timeout=60)
            seen = channel.directive, channel.dismissed
            changed.clear(), over.set()
            await asyncio.to_thread(changed.wait, 60)
        return seen

    assert asyncio.run(main()) == (directive, False)
