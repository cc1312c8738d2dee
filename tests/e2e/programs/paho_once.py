"""Publishes once over a WebSocket and hangs up, for each of ten clients: paho_once.py PROXY BROKER

Prints, as JSON, the topics that arrive at the broker.
"""

import json
import queue
import sys

import paho.mqtt.client as mqtt
from paho.mqtt import publish

proxy, broker = (address.split(":") for address in sys.argv[1:])
arrived = queue.Queue()
watcher = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, transport="websockets")
watcher.on_connect = lambda client, *_: client.subscribe("readings")
watcher.on_subscribe = lambda *_: arrived.put(None)
watcher.on_message = lambda _client, _data, message: arrived.put(message.topic)
watcher.connect(broker[0], int(broker[1]))
watcher.loop_start()
arrived.get(timeout=20)

for number in range(10):
    where = {"hostname": proxy[0], "port": int(proxy[1]), "transport": "websockets"}
    publish.single("readings", "1", client_id=f"once-{number}", **where)
print(json.dumps([arrived.get(timeout=20) for _ in range(10)]))
