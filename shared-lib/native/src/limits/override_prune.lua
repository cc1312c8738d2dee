-- Drops the listed overrides that have expired.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local all = redis.call('HGETALL', KEYS[2])
for i = 1, #all, 2 do
  local is_json, listed = pcall(cjson.decode, all[i + 1])
  local expires = is_json and type(listed) == 'table' and tonumber(listed.expires)
  if expires and expires <= now then redis.call('HDEL', KEYS[2], all[i]) end
end
