-- Sets or removes one counter's override, and clears those that have expired.
--
-- KEYS[1]  the hash of overrides that charge.lua reads
-- ARGV[1]  the counter's key
-- ARGV[2]  the packed quota and when it expires, or '' to remove it
-- ARGV[3]  optional: do nothing unless this is what the counter has now, '' for none
if ARGV[3] and ARGV[3] ~= (redis.call('HGET', KEYS[1], ARGV[1]) or '') then return end
if ARGV[2] == '' then return redis.call('HDEL', KEYS[1], ARGV[1]) end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local all, latest = redis.call('HGETALL', KEYS[1]), now
for i = 1, #all, 2 do
  local expires = struct.unpack('>d', all[i + 1]:sub(-8))
  if expires <= now then redis.call('HDEL', KEYS[1], all[i]) end
  latest = math.max(latest, expires)
end
redis.call('PEXPIRE', KEYS[1], math.ceil((latest - now) / 1000))
