-- Notes which MQTT connections are open.
--
-- KEYS[1]   exists while any is, so that `find.lua` need not look otherwise
-- KEYS[2..] for each report, its client's or device's connections, scored by when they run out
-- ARGV[1]   how long a report lasts, in milliseconds
-- ARGV[2..] for each report, the connection's id and whether it is open
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
for i = 2, #KEYS do
  local connection, is_open = ARGV[2 * i - 2], ARGV[2 * i - 1] == '1'
  redis.call('ZREMRANGEBYSCORE', KEYS[i], 0, now)
  if is_open then
    redis.call('ZADD', KEYS[i], now + ARGV[1], connection)
  else
    -- The connection that takes its session over may not have been reported yet.
    redis.call('ZADD', KEYS[i], 'XX', now + 1000, connection)
  end
  local last = redis.call('ZRANGE', KEYS[i], -1, -1, 'WITHSCORES')[2]
  if last then redis.call('PEXPIREAT', KEYS[i], last) end
end
redis.call('SET', KEYS[1], 1, 'PX', ARGV[1])
