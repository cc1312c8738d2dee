-- Comes before every script that works on a collection.
--
-- KEYS[1]  the journal: a stream of the changes that Postgres may lack
-- KEYS[2]  the hash of records: id -> JSON
-- KEYS[3]  for devices, the hash of clients: id -> device id
--
-- The mark is 'ORIGIN:VERSION SERVER', and then ' TOKEN' during a restore. It is a field of each
-- hash, so that it is lost whenever they are. No id has a control character.
local MARK = '\0weir'
local MAX_JOURNAL_ENTRIES, JOURNAL_TTL_SECONDS = 1000, 7 * 24 * 3600

-- Changes with each restart and failover, after which the data may be old.
local function server()
  local info = redis.pcall('INFO', 'server')
  return type(info) == 'string' and info:match('run_id:(%x+)') or 'unknown'
end

local function mark()
  local found = redis.call('HGET', KEYS[2], MARK)
  if KEYS[3] and redis.call('HGET', KEYS[3], MARK) ~= found then return '' end
  return found or ''
end

-- Whether this very server was brought up to date with Postgres.
local function is_verified()
  local marked_on = mark():match('^%S+ (%w+)$')
  return marked_on ~= nil and marked_on == server()
end

-- A caller that passes this back is refused if Redis has lost data or another caller took over.
local function fence()
  return mark() .. ' @' .. server()
end

local function fenced_off()
  return redis.error_reply('FENCED its data was replaced during the call')
end

-- The stream from which proxies learn which of their copies of devices are stale.
local CHANGED = KEYS[3] and KEYS[3]:sub(1, -#'clients' - 1) .. 'changed'
local MAX_CHANGED_ENTRIES, CHANGED_TTL_SECONDS = 1000, 24 * 3600

local function announce(ids)
  if not CHANGED then return end
  local entry = redis.call('XADD', CHANGED, 'MAXLEN', MAX_CHANGED_ENTRIES, '*', 'ids', table.concat(ids, '\n'))
  redis.call('EXPIRE', CHANGED, CHANGED_TTL_SECONDS)
  return entry
end

-- `ids` are the records that were written. `change` is left out when it is itself a replay.
local function journal(ids, change)
  if #ids == 0 then return end
  announce(ids)
  redis.call('XADD', KEYS[1], 'MAXLEN', MAX_JOURNAL_ENTRIES, '*',
    'ids', cjson.encode(ids), 'change', change or '')
  redis.call('EXPIRE', KEYS[1], JOURNAL_TTL_SECONDS)
end

