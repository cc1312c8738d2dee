-- Applies changes to devices, each one whole or not at all.
--
-- KEYS[1]  the hash of devices: id -> JSON { tags, clients, online, session, order }
-- KEYS[2]  the hash of clients: id -> device id
-- ARGV[1]  a JSON list of { device, delete, set, unset, bind, unbind, event }
-- ARGV[2]  the maximum number of tags, and of clients, for one device
--
-- `clients` maps each client to whether an event bound it. Such a binding ends when the device
-- comes online through another client, so ever-new client ids do not pile up.
--
-- Returns the indexes, from 0, of the changes that were refused for being too large.
local devices, clients, max_size = KEYS[1], KEYS[2], tonumber(ARGV[2])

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
  end
  redis.call('HSET', clients, client, id)
end

local refused = {}
for index, change in ipairs(cjson.decode(ARGV[1])) do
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
      if device.clients[client] == nil then redis.call('HDEL', clients, client) end
    end
    for client in pairs(device.clients) do
      if not before[client] then bind(client, change.device) end
    end
    if change.delete then
      redis.call('HDEL', devices, change.device)
    else
      redis.call('HSET', devices, change.device, cjson.encode(device))
    end
  end
end
return refused
