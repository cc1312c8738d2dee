-- Gives a detached request back the headers and metadata that it had in the first listener.
local function parse(word, next_word)
  local kind, rest = word:sub(1, 1), word:sub(2)
  if kind == 's' then
    return (rest:gsub('%%(%x%x)', function(hex) return string.char(tonumber(hex, 16)) end))
  elseif kind == 'n' then
    return tonumber(rest)
  elseif kind == 't' or kind == 'f' then
    return kind == 't'
  end
  local all = {}
  for item in next_word do
    if item == ']' or item == '}' then return all end
    local value = parse(item, next_word)
    if kind == '[' then all[#all + 1] = value else all[value] = parse(next_word(), next_word) end
  end
end

-- An internal redirect comes through here again, on the same connection but without the header.
-- So each connection's latest is kept, in two generations of bounded size.
local recent, older, recent_bytes = {}, {}, 0
local function keep(connection, carried)
  if recent_bytes > 8e6 then recent, older, recent_bytes = {}, recent, 0 end
  recent_bytes = recent_bytes + #carried - (recent[connection] and #recent[connection] or -100)
  recent[connection] = carried
end

local function restore(handle)
  local headers = handle:headers()
  local connection, carried = headers:get('x-weir-connection'), headers:get('x-weir-carried')
  if carried then keep(connection, carried) end

  local next_word = (recent[connection] or older[connection]):gmatch('[^ ]+')
  local held_back = parse(next_word(), next_word)
  if carried then
    for i = 1, #held_back, 2 do headers:remove(held_back[i]) end
    for i = 1, #held_back, 2 do headers:add(held_back[i], held_back[i + 1]) end
  end
  for namespace, fields in pairs(parse(next_word(), next_word)) do
    for key, value in pairs(fields) do
      handle:streamInfo():dynamicMetadata():set(namespace, key, value)
    end
  end
  -- Changing a header also makes Envoy choose the route again, now with the metadata.
  headers:remove('x-weir-connection')
  headers:remove('x-weir-carried')
end

function envoy_on_request(handle)
  -- Envoy would pass the request on after an error. Refused here, the filter routes it as usual.
  local restored, reason = pcall(restore, handle)
  if not restored then
    handle:logErr('weir: cannot restore a detached request: ' .. tostring(reason))
    handle:respond({ [':status'] = '503' }, 'cannot restore')
  end
end
