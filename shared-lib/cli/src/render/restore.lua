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

-- An internal redirect comes through here again, on the same connection and without the header.
-- It would skip the first listener's filters, so it is followed only if none of them left metadata,
-- as those that authorise do. That is kept for each connection, in two generations of bounded size.
local recent, older, count = {}, {}, 0
local function remember(connection, may_redirect)
  if count == 65536 then recent, older, count = {}, recent, 0 end
  if recent[connection] == nil then count = count + 1 end
  recent[connection] = may_redirect
end

local function restore(handle)
  local headers, metadata = handle:headers(), handle:streamInfo():dynamicMetadata()
  local connection, carried = headers:get('x-weir-connection'), headers:get('x-weir-carried')
  -- Changing a header also makes Envoy choose the route again, then with the metadata.
  headers:remove('x-weir-connection')
  headers:remove('x-weir-carried')
  if not carried then
    metadata:set('weir', 'redirected', 'redirected')
    local may_redirect = recent[connection] or recent[connection] == nil and older[connection]
    return assert(may_redirect, 'its internal redirect would skip the filters before Weir')
  end

  local next_word = carried:gmatch('[^ ]+')
  local held_back = parse(next_word(), next_word)
  local namespaces = parse(next_word(), next_word)
  local max_answer = next_word()
  if max_answer then metadata:set('weir', 'max_answer', parse(max_answer)) end
  remember(connection, next(namespaces) == nil)
  for i = 1, #held_back, 2 do headers:remove(held_back[i]) end
  for i = 1, #held_back, 2 do headers:add(held_back[i], held_back[i + 1]) end
  for namespace, fields in pairs(namespaces) do
    for key, value in pairs(fields) do metadata:set(namespace, key, value) end
  end
end

function envoy_on_request(handle)
  -- Envoy would pass the request on after an error. The filter routes one that never left here.
  local restored, reason = pcall(restore, handle)
  if not restored then
    handle:logErr('weir: cannot restore a detached request: ' .. tostring(reason))
    handle:respond({ [':status'] = '503' }, 'cannot restore')
  end
end
