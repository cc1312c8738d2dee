-- Looks up devices, each by its own id or by a client's.
--
-- ARGV  pairs: 'client' or 'device', then the id
--
-- Returns whether the registry is verified, and a list with { device id, JSON } or nil for each pair.
local devices, clients = KEYS[2], KEYS[3]
local found = {}
for i = 1, #ARGV, 2 do
  local id = ARGV[i + 1] ~= MARK and ARGV[i + 1]
  if id and ARGV[i] == 'client' then id = redis.call('HGET', clients, id) end
  local record = id and redis.call('HGET', devices, id)
  found[#found + 1] = record and { id, record } or false
end
return { is_verified() and 1 or 0, found }
