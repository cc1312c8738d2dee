"""Publishes over a WebSocket and hangs up: paho_once.py PROXY BROKER TOKEN SECONDS

Each of ten clients sends the token when it opens its WebSocket, is idle for so many seconds, and
sends three messages. Prints, as JSON, how many arrive at the broker.
"""

import json
import queue
import sys
import time

import paho.mqtt.client as mqtt

proxy, broker = (address.split(":") for address in sys.argv[1:3])
arrived = queue.Queue()


def connect(address, client_id, on_connect):
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, client_id, transport="websockets")
    client.ws_set_options(headers={"Authorization": f"Bearer {sys.argv[3]}"})
    client.on_connect = on_connect
    client.connect(address[0], int(address[1]))
    return client


def publish_and_leave(client, *_):
    time.sleep(float(sys.argv[4]))
    for _ in range(3):
        client.publish("readings", "1")
    client.disconnect()


watcher = connect(broker, "watcher", lambda client, *_: client.subscribe("readings"))
watcher.on_subscribe = lambda *_: arrived.put(None)
watcher.on_message = lambda _client, _data, message: arrived.put(message.payload)
watcher.loop_start()
arrived.get(timeout=20)

for number in range(10):
    connect(proxy, f"once-{number}", publish_and_leave).loop_forever()
count = 0
try:
    while arrived.get(timeout=3):
        count += 1
except queue.Empty:
    print(json.dumps(count))
