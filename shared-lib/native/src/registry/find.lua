-- Looks up devices, each by its own id or by a client's.
--
-- ARGV  pairs: 'client' or 'device', then the id
--
-- Returns whether the registry is verified, and a list with { device id, JSON } or nil for each pair.
local devices, clients = KEYS[2], KEYS[3]
local presence = devices:sub(1, -#'devices' - 1) .. 'presence'
local has_presence = redis.call('EXISTS', presence) == 1

-- A device is also online while a filter reports a connection of it, or of one of its clients.
local function with_presence(id, record)
  local device, keys = cjson.decode(record), { presence .. ':device:' .. id }
  for client in pairs(device.clients) do keys[#keys + 1] = presence .. ':client:' .. client end
  if redis.call('EXISTS', unpack(keys)) == 0 then return record end
  device.online = true
  return cjson.encode(device)
end

local found = {}
for i = 1, #ARGV, 2 do
  local id = ARGV[i + 1] ~= MARK and ARGV[i + 1]
  if id and ARGV[i] == 'client' then id = redis.call('HGET', clients, id) end
  local record = id and redis.call('HGET', devices, id)
  if record and has_presence then record = with_presence(id, record) end
  found[#found + 1] = record and { id, record } or false
end
return { is_verified() and 1 or 0, found }
