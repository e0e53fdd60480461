from shardkv.engine.client import Client, client_from


def _fields(client):
    named = {name: getattr(client, name) for name in dir(client) if not name.startswith("_")}
    return {name: value for name, value in named.items() if not callable(value)}


def test_every_field_travels_with_a_client():
    client = Client()
    for number, (name, value) in enumerate(_fields(client).items(), 1):
        unusual = {bool: True, int: number, bytes: b"%d" % number, list: [number]}[type(value)]
        setattr(client, name, unusual)
    assert _fields(client_from(client.export())) == _fields(client)
