-- The steps of saving and restoring a collection.
--
-- ARGV[1]    the step's name
-- ARGV[2]    the fence, or '' for a step that is safe without one
-- ARGV[3..]  the step's arguments
local records, clients = KEYS[2], KEYS[3]
local steps = {}

function steps.status()
  return { fence(), is_verified() and 1 or 0, redis.call('XLEN', KEYS[1]) }
end

-- Returns the new fence, or nil if the journal has an entry later than `replayed_until`.
function steps.mark(version, token, replayed_until)
  if replayed_until and #redis.call('XRANGE', KEYS[1], '(' .. replayed_until, '+', 'COUNT', 1) > 0 then
    return false
  end
  local value = version .. ' ' .. server() .. (token == '' and '' or ' ' .. token)
  for i = 2, #KEYS do redis.call('HSET', KEYS[i], MARK, value) end
  return fence()
end

function steps.journal(after, count)
  local entries = {}
  for i, entry in ipairs(redis.call('XRANGE', KEYS[1], '(' .. after, '+', 'COUNT', count)) do
    entries[i] = { entry[1], entry[2][2], entry[2][4] }
  end
  return entries
end

function steps.read(...)
  return redis.call('HMGET', records, ...)
end

local function clients_of(json)
  local is_json, record = pcall(cjson.decode, json)
  return is_json and type(record) == 'table' and record.clients or {}
end

-- A proxy that finds its cursor gone trusts none of its copies.
local function announce_all()
  if CHANGED then redis.call('DEL', CHANGED) end
end

local function write(id, json)
  local old = clients and redis.call('HGET', records, id)
  for client in pairs(old and clients_of(old) or {}) do
    if redis.call('HGET', clients, client) == id then redis.call('HDEL', clients, client) end
  end
  if json == '' then return redis.call('HDEL', records, id) end
  redis.call('HSET', records, id, json)
  for client in pairs(clients and clients_of(json) or {}) do redis.call('HSET', clients, client, id) end
end

-- Takes pairs of an id and its JSON, or '' to remove it.
function steps.write(...)
  local given = { ... }
  for i = 1, #given, 2 do write(given[i], given[i + 1]) end
  announce_all()
end

-- Whether all of this server's data was written since it started.
function steps.started_empty()
  local info = redis.pcall('INFO', 'persistence')
  local is_empty = type(info) == 'string' and info:find('rdb_last_load_keys_loaded:0', 1, true)
  return is_empty and info:find('aof_enabled:0', 1, true) and 1 or 0
end

-- A device that was entered into an empty Redis holds only what was said then.
local function merged_device(id, saved, newer)
  local device, is_changed = cjson.decode(saved), newer
  for client in pairs(device.clients) do
    if (redis.call('HGET', clients, client) or id) ~= id then
      device.clients[client], is_changed = nil, true
    end
  end
  if newer then
    newer = cjson.decode(newer)
    for group, value in pairs(newer.tags) do device.tags[group] = value end
    for client, by_event in pairs(newer.clients) do
      -- An event does not take over what an operator has bound.
      if device.clients[client] ~= false then device.clients[client] = by_event end
    end
    if newer.order and newer.order > (device.order or '') then
      device.online, device.session, device.order = newer.online, newer.session, newer.order
    end
  end
  return is_changed and cjson.encode(device) or saved
end

-- As `write`, for when whatever Redis has is newer.
function steps.merge(...)
  local given, changed = { ... }, {}
  for i = 1, #given, 2 do
    local id, saved = given[i], given[i + 1]
    local newer = redis.call('HGET', records, id)
    local merged = newer or saved
    if clients and saved ~= '' and saved ~= newer then merged = merged_device(id, saved, newer) end
    write(id, merged)
    if merged ~= saved then changed[#changed + 1] = id end
  end
  announce_all()
  journal(changed)
end

if ARGV[2] ~= '' and ARGV[2] ~= fence() then return fenced_off() end
return steps[ARGV[1]](unpack(ARGV, 3))
