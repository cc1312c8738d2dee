// Times the module's fingerprints in V8, the engine that Envoy embeds.
// Arguments: the module, a JSON file, the number of rounds. Prints microseconds per call.

import assert from 'node:assert';
import { readFileSync } from 'node:fs';

const [modulePath, documentPath, rounds] = process.argv.slice(2);
const unused = new Proxy({}, { get: (_, name) => () => assert.fail(`${name} was called`) });
const { instance } = await WebAssembly.instantiate(readFileSync(modulePath), { env: unused });
const { memory, document, canonical, through_value, hash_only } = instance.exports;

function load(text) {
  const bytes = Buffer.from(text);
  const place = document(bytes.length);
  new Uint8Array(memory.buffer).set(bytes, place);
}

function time(fingerprint) {
  const began = performance.now();
  let calls = 0;
  for (; performance.now() - began < 200; calls += 10) {
    for (let call = 0; call < 10; call++) fingerprint();
  }
  return ((performance.now() - began) * 1000) / calls;
}

const text = readFileSync(documentPath, 'utf8');
for (const fingerprint of [canonical, through_value]) {
  const of = (json) => (load(json), fingerprint());
  assert.equal(of(text), of(JSON.stringify(JSON.parse(text), null, 2)));
  assert.notEqual(of(text), of(text.replace('EUR', 'USD')));
}

load(text);
const round = () => [canonical, through_value, hash_only].map(time);
round();
console.log(JSON.stringify(Array.from({ length: Number(rounds) }, round)));
