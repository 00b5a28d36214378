"""Runs the shell commands that the tests send over a virtio-serial port, one line of JSON each."""

import glob
import json
import os
import subprocess
import tempfile
import time

ENV = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8", "USER": "root"}


def send(port, **message):
    # The first newline ends a line that a reboot cut short.
    data = f"\n{json.dumps(message)}\n".encode()
    while data:
        data = data[os.write(port, data) :]


def run(command, limit):
    # A file, since a pipe would stay open for as long as anything that the command left running.
    with tempfile.TemporaryFile(dir="/run") as output:
        argv = ["timeout", "-k", "5", str(limit), "bash", "-e", "-o", "pipefail", "-c", command]
        code = subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=ENV, cwd="/root")
        output.seek(0)
        return code, output.read().decode(errors="replace")


def main():
    while not (ports := glob.glob("/dev/vport*")):
        time.sleep(0.1)
    port, unread = os.open(ports[0], os.O_RDWR), b""
    send(port, booted=True)
    while data := os.read(port, 1 << 16):
        *lines, unread = (unread + data).split(b"\n")
        for request in map(json.loads, lines):
            code, output = run(request["command"], request["limit"])
            send(port, id=request["id"], code=code, output=output)


if __name__ == "__main__":
    main()
