"""A stand-in for the routes of the Hub's API that an upload uses, following huggingface_hub's client."""

import base64
import json

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

TOKEN = "hf_standin"


class Hub:
    def __init__(self):
        self.repositories = {}
        """By id: `private`, and `files` by their paths."""
        self.commits = 0
        self.out_of_space = False
        self._large = {}
        model = "/api/models/{owner}/{name}"
        self.app = Starlette(
            routes=[
                Route("/api/whoami-v2", self._whoami),
                Route("/api/repos/create", self._create, methods=["POST"]),
                Route("/api/validate-yaml", lambda _: JSONResponse({}), methods=["POST"]),
                Route(model, self._describe),
                Route(f"{model}/preupload/main", self._preupload, methods=["POST"]),
                Route(f"{model}/commit/main", self._commit, methods=["POST"]),
                Route("/{owner}/{name}.git/info/lfs/objects/batch", self._batch, methods=["POST"]),
                Route("/lfs/{oid}", self._store, methods=["PUT"]),
            ]
        )

    async def _whoami(self, request):
        known = request.headers.get("authorization") == f"Bearer {TOKEN}"
        return JSONResponse({"name": "me"} if known else {"error": "Invalid credentials"}, 200 if known else 401)

    async def _create(self, request):
        body = await request.json()
        name = f"{body['organization'] or 'me'}/{body['name']}"
        status = 409 if name in self.repositories else 200
        private = body.get("private") or body.get("visibility") == "private"
        self.repositories.setdefault(name, {"private": private, "files": {".gitattributes": b""}})
        return JSONResponse({"url": f"{request.base_url}{name}"}, status)

    async def _describe(self, request):
        if not (found := self.repositories.get(_id(request))):
            return JSONResponse({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        files = [{"rfilename": path} for path in found["files"]]
        return JSONResponse({"id": _id(request), "private": found["private"], "siblings": files})

    async def _preupload(self, request):
        paths = [file["path"] for file in (await request.json())["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return JSONResponse(
            {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
        )

    async def _batch(self, request):
        if self.out_of_space:
            return JSONResponse({"error": "Storage limit reached"}, 403)
        objects = (await request.json())["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{request.base_url}lfs/{item['oid']}"}}
        return JSONResponse({"transfer": "basic", "objects": objects})

    async def _store(self, request):
        self._large[request.path_params["oid"]] = await request.body()
        return Response()

    async def _commit(self, request):
        files = self.repositories[_id(request)]["files"]
        for line in map(json.loads, (await request.body()).splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = self._large[line["value"]["oid"]]
        self.commits += 1
        return JSONResponse({"commitUrl": f"{request.base_url}{_id(request)}/commit/{'0' * 40}", "commitOid": "0" * 40})


def _id(request):
    return "{owner}/{name}".format(**request.path_params)
