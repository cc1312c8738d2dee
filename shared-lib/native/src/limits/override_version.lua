-- Reads the list of overrides, unless it is as the caller last saw it.
--
-- ARGV[1]  the version that the caller has
--
-- Returns the version, whether the list is verified, the time, and the JSON of each entry or nil.
local last = redis.call('XREVRANGE', KEYS[1], '+', '-', 'COUNT', 1)[1]
local verified = is_verified() and 1 or 0
local version = table.concat({ mark(), verified, last and last[1] or '', redis.call('HLEN', KEYS[2]) }, ' ')
local time = redis.call('TIME')
return { version, verified, time[1] * 1000000 + time[2], version ~= ARGV[1] and redis.call('HVALS', KEYS[2]) }
