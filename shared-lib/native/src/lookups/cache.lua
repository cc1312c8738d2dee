-- Reads, fills, fences and invalidates the cached documents of one collection.
--
-- KEYS[1]   the collection's epoch. Deleting it drops every document.
-- KEYS[2]   the server on which that epoch began
-- KEYS[3..] one document for each operation: a hash of `epoch`, `version`, and for each variant V
--           tV  when it was stored and when it expires
--           dV  the detail part
--           mV  the meta part
--           lV  when the lease of the request that is filling it ends; negated if others
--               should not wait for that request
--           While a document is being written, its hash holds only `fences` and expires with the
--           last of them: when the fence of abandoned writes ends, then each writer and its end.
-- ARGV[1]   the verb
-- ARGV[2]   random bytes, for any new epoch or version
-- ARGV[3..] for each operation, the arguments of the verb's function below
--
-- Returns what that function returns, for each operation. Times are in milliseconds.
local FILL_MS, VERSION_MS, MAX_FIELDS, LEASE_BYTES = 3000, 60000, 96, 256
local FENCE_MS, MAX_WRITERS = 300000, 128

local verb, random = ARGV[1], ARGV[2]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local epoch = redis.call('GET', KEYS[1])

local function extend_ttl(key, ttl)
  if redis.call('PTTL', key) < ttl then redis.call('PEXPIRE', key, string.format('%d', ttl)) end
end

-- A snapshot or a promoted replica may lack an invalidation, and either has a new replication id.
-- A demoted primary fails here, because it cannot write.
local function check_epoch()
  local role, id = redis.call('INFO', 'replication'):match('role:(%a+).-master_replid:(%x+)')
  if not id then error('INFO replication gives no master_replid, which the cache needs') end
  local server, known = role .. id, redis.call('GET', KEYS[2])
  -- Data of 0.1.0 names no server, and keeps its epoch.
  if not epoch or known and known ~= server then
    epoch = random
    redis.call('SET', KEYS[1], epoch)
  end
  if known ~= server then redis.call('SET', KEYS[2], server) end
end

local function hit(key, part, variant)
  local stamp = redis.call('HGET', key, 't' .. variant)
  if not stamp then return end
  local stored, expires = struct.unpack('>dd', stamp)
  if expires <= now then return end
  local field = part .. variant
  local size = redis.call('HSTRLEN', key, field)
  local answer = size
  if fits_inline(size) then answer = redis.call('HGET', key, field) end
  return answer and { 'hit', answer, now - stored, field .. stamp }
end

local verbs = {}

local function no_hit(what, version)
  return { what, version or '', 0, '' }
end

-- Returns { 'hit', the answer or its size, age, its field and stamp }, or else one of:
--   'lease' and the version: this request is to fill it
--   'miss' and the version: so may any other
--   'filling' or 'bypass'
function verbs.read(key, part, variant, missing_variant)
  local held = redis.call('HMGET', key, 'epoch', 'version', 'l' .. variant, 'fences')
  if held[4] then return no_hit('bypass') end
  local version, lease = held[2], tonumber(held[3]) or 0
  if held[1] == epoch then
    local found = hit(key, part, variant) or missing_variant ~= '' and hit(key, 'd', missing_variant)
    if found then return found end
    if lease > now then return no_hit('filling') end
    if -lease > now then return no_hit('miss', version) end
  end
  if not may_keep_optional(LEASE_BYTES) then return no_hit('bypass') end
  -- Starting afresh also bounds a document that is asked for under ever-new variants.
  if held[1] ~= epoch or redis.call('HLEN', key) > MAX_FIELDS then
    version = random
    redis.call('UNLINK', key)
    redis.call('HSET', key, 'epoch', epoch, 'version', version)
  end
  redis.call('HSET', key, 'l' .. variant, string.format('%d', now + FILL_MS))
  extend_ttl(key, VERSION_MS)
  return no_hit('lease', version)
end

-- As `read`, but it takes no lease, and gives 'bypass' for all but a hit that fits in the reply.
function verbs.peek(key, part, variant)
  local found = redis.call('HGET', key, 'epoch') == epoch and hit(key, part, variant)
  return found and type(found[2]) == 'string' and found or no_hit('bypass')
end

-- The version was read before the request was forwarded, so an answer that a write has overtaken
-- is never stored. `how` is 'store', 'uncacheable' or 'abandoned'. Returns 1 if Redis had no room.
function verbs.finish(key, version, read_variant, how, variant, ttl, detail, meta)
  local held = redis.call('HMGET', key, 'epoch', 'version')
  if held[1] ~= epoch or held[2] ~= version then return 0 end
  local is_dropped = how == 'store' and not may_keep_optional(#detail + #meta)
  if is_dropped then how = 'uncacheable' end
  if how == 'uncacheable' or how == 'store' and variant ~= read_variant then
    redis.call('HSET', key, 'l' .. read_variant, string.format('%d', -(now + FILL_MS)))
  else
    redis.call('HDEL', key, 'l' .. read_variant)
  end
  if how == 'store' then
    redis.call('HDEL', key, 'm' .. variant)
    redis.call('HSET', key, 't' .. variant, struct.pack('>dd', now, now + ttl), 'd' .. variant, detail)
    if meta ~= '' then redis.call('HSET', key, 'm' .. variant, meta) end
    extend_ttl(key, tonumber(ttl))
  end
  return is_dropped and 1 or 0
end

function verbs.invalidate(key)
  -- With no epoch nothing is cached, which is the usual case for a bloom.
  if epoch and redis.call('HEXISTS', key, 'fences') == 0 then redis.call('UNLINK', key) end
  return 0
end

-- Drops the document, and with it the version under which a fill could be stored.
-- `step` is 'begin', 'finished' or 'abandoned'.
function verbs.fence(key, step, writer)
  local held = redis.call('HGET', key, 'fences') or struct.pack('>d', 0)
  local abandoned, at = struct.unpack('>d', held)
  local writers, last = {}, 0
  local function keep(one, ends)
    writers[#writers + 1], last = struct.pack('>c16d', one, ends), math.max(last, ends)
  end
  while at <= #held do
    local other, ends
    other, ends, at = struct.unpack('>c16d', held, at)
    if other ~= writer and ends > now then keep(other, ends) end
  end
  if step == 'begin' and #writers < MAX_WRITERS then
    keep(writer, now + FENCE_MS)
  elseif step ~= 'finished' then
    -- A writer beyond MAX_WRITERS is treated as abandoned.
    abandoned = now + FENCE_MS
  end
  last = math.max(last, abandoned)
  redis.call('UNLINK', key)
  if last > now then
    redis.call('HSET', key, 'fences', struct.pack('>d', abandoned) .. table.concat(writers))
    redis.call('PEXPIREAT', key, string.format('%d', last))
  end
  return 0
end

if verb == 'read' or verb == 'peek' then check_epoch() end
local replies, arity = {}, (#ARGV - 2) / (#KEYS - 2)
for i = 1, #KEYS - 2 do
  replies[i] = verbs[verb](KEYS[i + 2], unpack(ARGV, 3 + (i - 1) * arity, 2 + i * arity))
end
return replies
