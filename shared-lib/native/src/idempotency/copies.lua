-- Reads and keeps copies of the ledger's answers.
--
-- KEYS  one string for each copy. An empty one marks a key that was forgotten, and keeps late copies out.
-- ARGV  none, to read; or else each copy's value and its life in milliseconds
--
-- Returns, for each key that is read: the value, its size, or nil if there is none.
-- For each that is written: whether Redis had room for it.
local replies = {}
for i, key in ipairs(KEYS) do
  if #ARGV == 0 then
    local size = redis.call('STRLEN', key)
    replies[i] = size > 0 and (fits_inline(size) and redis.call('GET', key) or size)
  elseif may_keep_optional(#ARGV[i * 2 - 1]) then
    redis.call('SET', key, ARGV[i * 2 - 1], 'PX', ARGV[i * 2], 'NX')
    replies[i] = 1
  else
    replies[i] = 0
  end
end
return replies
