-- Applies changes to devices, each one whole or not at all.
--
-- ARGV[1]  JSON: { max_size, changes }. `max_size` bounds one device's tags, and its clients. Each
--          change is { device, delete, set, unset, bind, unbind, event }
-- ARGV[2]  the fence, if this is a replay
--
-- A device is stored as JSON: { tags, clients, online, session, order }.
-- `clients` maps each client to whether an event bound it. Such a binding ends when the device
-- comes online through another client, so ever-new client ids do not pile up.
--
-- Returns the indexes, from 0, of the changes that were refused for being too large.
if ARGV[2] and ARGV[2] ~= fence() then return fenced_off() end
local devices, clients, given = KEYS[2], KEYS[3], cjson.decode(ARGV[1])
local max_size, written = given.max_size, {}

local function load(id)
  local stored = redis.call('HGET', devices, id)
  return stored and cjson.decode(stored) or { tags = {}, clients = {} }
end

local function size(map)
  local count = 0
  for _ in pairs(map) do count = count + 1 end
  return count
end

local function apply_event(device, event)
  -- Events can arrive twice, or late from a dead worker.
  if device.order and event.order <= device.order then return end
  if event.online then
    if device.session and device.clients[device.session] then
      device.clients[device.session] = nil
    end
    if event.client and device.clients[event.client] == nil then
      device.clients[event.client] = true
    end
    device.session = event.client
  elseif event.client and device.session and event.client ~= device.session then
    -- An old connection closed after a new one had opened.
    return
  end
  device.online, device.order = event.online, event.order
end

local function bind(client, id)
  local previous = redis.call('HGET', clients, client)
  if previous and previous ~= id then
    local other = load(previous)
    other.clients[client] = nil
    redis.call('HSET', devices, previous, cjson.encode(other))
    written[#written + 1] = previous
  end
  redis.call('HSET', clients, client, id)
end

local accepted, refused = {}, {}
for index, change in ipairs(given.changes) do
  local device, before = load(change.device), {}
  for client in pairs(device.clients) do before[client] = true end

  for group, value in pairs(change.set) do device.tags[group] = value end
  for _, group in ipairs(change.unset) do device.tags[group] = nil end
  for _, client in ipairs(change.bind) do device.clients[client] = false end
  for _, client in ipairs(change.unbind) do device.clients[client] = nil end
  if change.event then apply_event(device, change.event) end
  if change.delete then device.clients = {} end

  if size(device.tags) > max_size or size(device.clients) > max_size then
    refused[#refused + 1] = index - 1
  else
    for client in pairs(before) do
      if device.clients[client] == nil and redis.call('HGET', clients, client) == change.device then
        redis.call('HDEL', clients, client)
      end
    end
    -- A restore may have given one of the device's clients to another, so a replay binds it anew.
    for _, client in ipairs(change.bind) do before[client] = nil end
    if change.event and change.event.client and ARGV[2] and device.order == change.event.order then
      before[change.event.client] = nil
    end
    for client in pairs(device.clients) do
      if not before[client] then bind(client, change.device) end
    end
    if change.delete then
      redis.call('HDEL', devices, change.device)
    else
      redis.call('HSET', devices, change.device, cjson.encode(device))
    end
    accepted[#accepted + 1], written[#written + 1] = change, change.device
  end
end
journal(written, not ARGV[2] and cjson.encode({ max_size = max_size, changes = accepted }))
return refused
