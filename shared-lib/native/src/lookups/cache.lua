-- Reads, fills and invalidates the cached documents of one collection.
--
-- KEYS[1]   the collection's epoch. Deleting it drops every document.
-- KEYS[2..] one document for each operation: a hash of `epoch`, `version`, and for each variant V
--           tV  when it was stored and when it expires
--           dV  the detail part
--           mV  the meta part
--           lV  until when one request is filling it; negative if nobody need wait for that
-- ARGV[1]   the verb
-- ARGV[2]   random bytes, for any new epoch or version
-- ARGV[3..] for each operation, the arguments of the verb's function below
--
-- Returns what that function returns, for each operation. Times are in milliseconds.
local FILL_MS, VERSION_MS, MOST_FIELDS = 3000, 60000, 96

local verb, random = ARGV[1], ARGV[2]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local epoch = redis.call('GET', KEYS[1])

local function keep_for(key, life)
  if redis.call('PTTL', key) < life then redis.call('PEXPIRE', key, string.format('%d', life)) end
end

local function hit(key, part, variant)
  local stamp = redis.call('HGET', key, 't' .. variant)
  if not stamp then return end
  local stored, expires = struct.unpack('>dd', stamp)
  local answer = expires > now and redis.call('HGET', key, part .. variant)
  return answer and { 'hit', answer, now - stored }
end

local verbs = {}

-- Returns { 'hit', answer, age }, { 'miss', version, 0 } or { 'filling', '', 0 }.
function verbs.read(key, part, variant, missing_variant)
  if not epoch then
    epoch = random
    redis.call('SET', KEYS[1], epoch)
  end
  local held = redis.call('HMGET', key, 'epoch', 'version', 'l' .. variant)
  local version, lease = held[2], tonumber(held[3]) or 0
  if held[1] == epoch then
    local found = hit(key, part, variant) or missing_variant ~= '' and hit(key, 'd', missing_variant)
    if found then return found end
    if lease > now then return { 'filling', '', 0 } end
    if -lease > now then return { 'miss', version, 0 } end
  end
  -- Starting afresh also bounds a document that is asked for under ever-new variants.
  if held[1] ~= epoch or redis.call('HLEN', key) > MOST_FIELDS then
    version = random
    redis.call('UNLINK', key)
    redis.call('HSET', key, 'epoch', epoch, 'version', version)
  end
  redis.call('HSET', key, 'l' .. variant, string.format('%d', now + FILL_MS))
  keep_for(key, VERSION_MS)
  return { 'miss', version, 0 }
end

-- The version was read before the request was forwarded, so an answer that a write has overtaken
-- is never stored. `how` is 'store', 'uncacheable' or 'abandoned'.
function verbs.finish(key, version, read_variant, how, variant, ttl, detail, meta)
  local held = redis.call('HMGET', key, 'epoch', 'version')
  if held[1] ~= epoch or held[2] ~= version then return 0 end
  if how == 'uncacheable' or how == 'store' and variant ~= read_variant then
    redis.call('HSET', key, 'l' .. read_variant, string.format('%d', -(now + FILL_MS)))
  else
    redis.call('HDEL', key, 'l' .. read_variant)
  end
  if how == 'store' then
    redis.call('HDEL', key, 'm' .. variant)
    redis.call('HSET', key, 't' .. variant, struct.pack('>dd', now, now + ttl), 'd' .. variant, detail)
    if meta ~= '' then redis.call('HSET', key, 'm' .. variant, meta) end
    keep_for(key, tonumber(ttl))
  end
  return 0
end

function verbs.invalidate(key)
  -- With no epoch nothing is cached, which is the usual case for a bloom.
  return epoch and redis.call('UNLINK', key) or 0
end

local replies, arity = {}, (#ARGV - 2) / (#KEYS - 1)
for i = 1, #KEYS - 1 do
  replies[i] = verbs[verb](KEYS[i + 1], unpack(ARGV, 3 + (i - 1) * arity, 2 + i * arity))
end
return replies
