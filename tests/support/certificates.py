"""An authority, a server's certificate and a client's, as files."""

import ssl

import trustme

from support.processes import HOST, free_port


class Certificates:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.authority = trustme.CA()
        self.ca = folder / "ca.pem"
        self.authority.cert_pem.write_to_path(self.ca)
        self.cert, self.key = folder / "server.pem", folder / "server.key"
        self.client_cert, self.client_key = folder / "client.pem", folder / "client.key"
        self.issue(self.cert, self.key)
        self.issue(self.client_cert, self.client_key)
        self.port = free_port()

    def issue(self, cert, key):
        issued = self.authority.issue_cert(HOST)
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)

    def server_flags(self):
        files = ["--tls-cert-file", self.cert, "--tls-key-file", self.key]
        return ["--tls-port", self.port, *files, "--tls-ca-cert-file", self.ca]

    def client_flags(self):
        """As redis-cli and our tools take them."""
        files = ["--cacert", self.ca, "--cert", self.client_cert, "--key", self.client_key]
        return [str(flag) for flag in ("-h", HOST, "-p", self.port, "--tls", *files)]

    def client_context(self, identified=True):
        context = ssl.create_default_context(cafile=self.ca)
        if identified:
            context.load_cert_chain(self.client_cert, self.client_key)
        return context
