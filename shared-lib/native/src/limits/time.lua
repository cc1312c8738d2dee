-- The clock, in microseconds, of the node that has KEYS[1].
local time = redis.call('TIME')
return time[1] * 1000000 + time[2]
