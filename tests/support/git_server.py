"""A git repository served by `git http-backend`, as a route of an Origin."""

import asyncio
import os
import subprocess

from aiohttp import web


def make_repository(folder, files):
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    settings = ["-c", "user.name=test", "-c", "user.email=test@git.test", "-c", "core.compression=0"]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder.parent)}
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add files"], ["config", "core.compression", "0"]):
        subprocess.run(["git", *settings, *step], cwd=folder, env=env, check=True)


def git_route(root):
    async def handle(request):
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "PATH_INFO": request.path,
            "QUERY_STRING": request.query_string,
            "REQUEST_METHOD": request.method,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        backend = await asyncio.create_subprocess_exec("git", "http-backend", env=env, **pipes)
        backend.stdin.write(request["body"])
        backend.stdin.close()
        head = (await backend.stdout.readuntil(b"\r\n\r\n")).decode().strip()
        headers = dict(line.split(": ", 1) for line in head.split("\r\n"))
        response = web.StreamResponse(status=int(headers.pop("Status", "200").split()[0]), headers=headers)
        await response.prepare(request)
        while chunk := await backend.stdout.read(1 << 18):
            await response.write(chunk)
        await backend.wait()
        return response

    return handle
