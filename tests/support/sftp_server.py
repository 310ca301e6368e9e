"""An SFTP server on localhost for the working directory. Its argument is the port.

Once a client has asked about the path /drop-after/N, the server answers N more requests, and then hangs up.
"""

import contextlib
import os
import socket
import sys

import paramiko
from paramiko import SFTP_OK, SFTPAttributes


class Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        is_known = (username, password) == ("dummy", "dummy-secret")
        return paramiko.AUTH_SUCCESSFUL if is_known else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


class Server(paramiko.SFTPServer):
    requests_left = -1

    def _process(self, *request):
        Server.requests_left -= 1
        if Server.requests_left == -1:
            self.sock.get_transport().close()
        else:
            super()._process(*request)


def on_the_disk(method):
    def answer(self, path, *args):
        if path.startswith("/drop-after/"):
            Server.requests_left = int(path.rpartition("/")[2])
        try:
            return method(f".{self.canonicalize(path)}", *args)
        except OSError as error:
            return Server.convert_errno(error.errno)

    return answer


def open_file(path, flags, _):
    handle = paramiko.SFTPHandle(flags)
    file = os.fdopen(os.open(path, flags, 0o600), "wb" if flags & os.O_WRONLY else "rb")
    handle.readfile = handle.writefile = file
    handle.stat = lambda: SFTPAttributes.from_stat(os.stat(path))
    return handle


class Files(paramiko.SFTPServerInterface):
    open = on_the_disk(open_file)
    stat = lstat = on_the_disk(lambda path: SFTPAttributes.from_stat(os.stat(path)))
    list_folder = on_the_disk(
        lambda path: [SFTPAttributes.from_stat(e.stat(), e.name) for e in os.scandir(path)]
    )
    remove = on_the_disk(lambda path: os.remove(path) or SFTP_OK)
    mkdir = on_the_disk(lambda path, _: os.mkdir(path) or SFTP_OK)
    rmdir = on_the_disk(lambda path: os.rmdir(path) or SFTP_OK)


if __name__ == "__main__":
    key = paramiko.ECDSAKey.generate()
    with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as listener:
        while True:
            connection, _ = listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport = paramiko.Transport(connection)
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", Server, Files)
            # The first connection only asks whether the port is open.
            with contextlib.suppress(paramiko.SSHException, EOFError, OSError):
                transport.start_server(server=Login())
