"""The client, against a server on loopback that takes one token at a time."""

import asyncio
import json

import pytest
from aiohttp import test_utils, web

from reslice_operator.backends.kubernetes.client import ApiError, Kube


def test_a_kubeconfigs_plugin_is_run_again_when_its_token_has_expired(tmp_path):
    credential, kubeconfig, accepted = tmp_path / "credential", tmp_path / "kubeconfig", []
    version = "client.authentication.k8s.io/v1beta1"

    def rotate(token):
        credential.write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}))
        accepted[:] = [f"Bearer {token}"]

    async def answer(request):
        known = request.headers["Authorization"] in accepted
        return web.json_response({"message": "hello" if known else "Unauthorized"}, status=200 if known else 401)

    async def scenario():
        async with test_utils.RawTestServer(answer, host="127.0.0.1") as server:
            plugin = {"apiVersion": version, "command": "cat", "args": [str(credential)]}
            parts = {
                "cluster": {"server": f"http://127.0.0.1:{server.port}"},
                "user": {"exec": plugin},
                "context": {"cluster": "only", "user": "only"},
            }
            lists = {f"{kind}s": [{"name": "only", kind: part}] for kind, part in parts.items()}
            kubeconfig.write_text(json.dumps(lists | {"current-context": "only"}))
            rotate("first")
            kube = await Kube.connect(str(kubeconfig))
            rotate("second")
            assert await kube.request("GET", "/") == {"message": "hello"}
            accepted.clear()
            with pytest.raises(ApiError, match="Unauthorized"):
                await kube.request("GET", "/")
            await kube.close()

    asyncio.run(scenario())
