-- Changes one entry of the list of overrides.
--
-- ARGV[1]  JSON: { key, value }, with no value to remove the entry
-- ARGV[2]  the fence, if this is a replay
if ARGV[2] and ARGV[2] ~= fence() then return fenced_off() end
local change = cjson.decode(ARGV[1])
if type(change.value) == 'string' then
  redis.call('HSET', KEYS[2], change.key, change.value)
else
  redis.call('HDEL', KEYS[2], change.key)
end
journal({ change.key }, not ARGV[2] and ARGV[1])
