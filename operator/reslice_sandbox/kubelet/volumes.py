"""Puts a pod's volumes in its directory. There are no mounts: `environment.py` rewrites the paths instead."""

import base64
from pathlib import Path

from reslice_operator.api.model import Json
from reslice_operator.backends.kubernetes.client import Kube


async def read_data(kube: Kube, namespace: str, plural: str, name: str) -> dict[str, bytes]:
    """The keys of a Secret or ConfigMap."""
    data = (await kube.request("GET", f"/api/v1/namespaces/{namespace}/{plural}/{name}")).get("data", {})
    return {key: base64.b64decode(value) if plural == "secrets" else value.encode() for key, value in data.items()}


async def bound_token(kube: Kube, pod: Json, audience: str | None) -> str:
    """The token is valid for as long as the pod exists, so the stand-in never has to rotate it."""
    metadata, account = pod["metadata"], pod["spec"]["serviceAccountName"]
    spec = {
        "audiences": [audience] if audience else [],
        "expirationSeconds": 365 * 86400,
        "boundObjectRef": {
            "apiVersion": "v1",
            "kind": "Pod",
            "name": metadata["name"],
            "uid": metadata["uid"],
        },
    }
    path = f"/api/v1/namespaces/{metadata['namespace']}/serviceaccounts/{account}/token"
    return str((await kube.request("POST", path, {"spec": spec}))["status"]["token"])


async def materialize(kube: Kube, pod: Json, root: Path) -> dict[str, Path]:
    namespace, places = pod["metadata"]["namespace"], {}
    for volume in pod["spec"].get("volumes", ()):
        if "hostPath" in volume:
            places[volume["name"]] = Path(volume["hostPath"]["path"])
            continue
        files = {}
        if "secret" in volume:
            files = await read_data(kube, namespace, "secrets", volume["secret"]["secretName"])
        if "configMap" in volume:
            files = await read_data(kube, namespace, "configmaps", volume["configMap"]["name"])
        for source in volume.get("projected", {}).get("sources", ()):
            if token := source.get("serviceAccountToken"):
                files[token["path"]] = (await bound_token(kube, pod, token.get("audience"))).encode()
        place = places[volume["name"]] = root / "volumes" / volume["name"]
        place.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (place / name).write_bytes(content)
    return places
