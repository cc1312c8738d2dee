"""Publishes with paho, and prints what became of it as JSON: paho_client.py CALL

CALL is JSON with `proxy` and `broker` (each `HOST:PORT`), `transport`, `version`, `qos`, `count`
and `bytes`. A second client, straight at the broker, counts what arrives.
"""

import json
import sys
import threading

import paho.mqtt.client as mqtt

call = json.loads(sys.argv[1])
codes, delivered = [], []
subscribed, ended, is_over = threading.Event(), threading.Event(), threading.Event()


def connect(client_id, address, **callbacks):
    client = mqtt.Client(
        mqtt.CallbackAPIVersion.VERSION2,
        client_id,
        protocol=call["version"],
        transport=call["transport"],
        reconnect_on_failure=False,
    )
    for name, callback in callbacks.items():
        setattr(client, name, callback)
    host, port = address.split(":")
    client.connect(host, int(port))
    client.loop_start()
    return client


def on_message(_client, _data, message):
    if message.topic == "end":
        is_over.set()
    else:
        delivered.append(len(message.payload))


def publish_all(client, *_):
    for _ in range(call["count"]):
        client.publish("readings", b"x" * call["bytes"], call["qos"])
    client.publish("end", qos=1)


def on_publish(_client, _data, _id, code, _properties):
    codes.append(code.value)
    if len(codes) > call["count"]:
        ended.set()


watcher = connect(
    "watcher",
    call["broker"],
    on_connect=lambda client, *_: client.subscribe([("readings", 0), ("end", 0)]),
    on_subscribe=lambda *_: subscribed.set(),
    on_message=on_message,
)
assert subscribed.wait(20)
connect(
    call["client_id"],
    call["proxy"],
    on_connect=publish_all,
    on_publish=on_publish,
    on_disconnect=lambda *_: ended.set(),
)
assert ended.wait(20)
if len(codes) <= call["count"]:
    watcher.publish("end")
assert is_over.wait(20)
print(json.dumps({"codes": codes[: call["count"]], "delivered": delivered}))
