"""Sends one request with Requests, and prints the answer as JSON: browser.py JAR REQUEST

JAR is the file that keeps the cookies. REQUEST is the arguments of `Session.request`, as JSON.
"""

import json
import sys
from http.cookiejar import LWPCookieJar
from pathlib import Path

import requests

jar = LWPCookieJar(sys.argv[1])
if Path(sys.argv[1]).exists():
    jar.load(ignore_discard=True)

with requests.Session() as session:
    session.trust_env = False
    session.cookies = jar
    response = session.request(**json.loads(sys.argv[2]))
jar.save(ignore_discard=True)

answer = {
    "status": response.status_code,
    "headers": dict(response.headers),
    "body": response.text,
    "redirects": [redirect.status_code for redirect in response.history],
}
print(json.dumps(answer))
