-- Puts a finished draft in the place of the saved bloom.
--
-- KEYS[1]  the draft, which expires by itself if its writer dies
-- KEYS[2]  the saved bloom
-- ARGV[1]  how many fields a whole draft has
if redis.call('HLEN', KEYS[1]) ~= tonumber(ARGV[1]) then
  return redis.error_reply('the draft was lost while it was written')
end
redis.call('UNLINK', KEYS[2])
redis.call('RENAME', KEYS[1], KEYS[2])
return redis.call('PERSIST', KEYS[2])
