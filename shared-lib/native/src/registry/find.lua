-- Looks up devices, each by its own id or by a client's.
--
-- KEYS[1]  the hash of devices: id -> JSON
-- KEYS[2]  the hash of clients: id -> device id
-- ARGV     pairs: 'client' or 'device', then the id
--
-- Returns { device id, JSON } for each pair, or nil.
local found = {}
for i = 1, #ARGV, 2 do
  local id = ARGV[i + 1]
  if ARGV[i] == 'client' then id = redis.call('HGET', KEYS[2], id) end
  local record = id and redis.call('HGET', KEYS[1], id)
  found[#found + 1] = record and { id, record } or false
end
return found
