-- Says which devices have changed since a cursor.
--
-- ARGV[1]  the cursor: an entry of the stream, and the server that had it
--
-- Returns the new cursor, and the ids in lines, or nil if that cannot be told or would be too long.
local MAX_BYTES = 256 * 1024
local entry, seen_on = ARGV[1]:match('^(%d+%-%d+) (%w+)$')
local newest = redis.call('XREVRANGE', CHANGED, '+', '-', 'COUNT', 1)[1]
local this_server = server()
local cursor = (newest and newest[1] or announce({})) .. ' ' .. this_server
if seen_on ~= this_server or #redis.call('XRANGE', CHANGED, entry, entry) == 0 then
  return { cursor, false }
end

local lists, bytes = {}, 0
repeat
  local page = redis.call('XRANGE', CHANGED, '(' .. entry, '+', 'COUNT', 50)
  for _, found in ipairs(page) do
    entry, lists[#lists + 1], bytes = found[1], found[2][2], bytes + #found[2][2]
  end
  if bytes > MAX_BYTES then return { cursor, false } end
until #page < 50
return { cursor, table.concat(lists, '\n') }
