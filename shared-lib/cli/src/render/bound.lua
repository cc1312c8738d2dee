
-- Envoy buffers each detached answer whole, so only a few that are too large to be stored may be on
-- their way at once. Any other is cut off, and ends in a mark by which the filter knows that.
local BUDGET, LARGEST, CUT_OFF = 128 * 2 ^ 20, 32 * 2 ^ 20, '\0weir: this answer was cut off\0'
local on_their_way = {}

-- A stream that is reset never gives its room back, so room also expires.
local function reserve(bytes)
  local used, now = bytes, os.time()
  for room in pairs(on_their_way) do
    if room.expires < now then on_their_way[room] = nil else used = used + room.bytes end
  end
  if used > BUDGET then return end
  local room = { bytes = bytes, expires = now + 300 }
  on_their_way[room] = true
  return room
end

function envoy_on_response(handle)
  local length = tonumber(handle:headers():get('content-length'))
  if length and length <= 2 ^ 20 then return end
  local own = handle:streamInfo():dynamicMetadata():get('weir')
  local free = math.max(2 ^ 20, own and own.max_answer or 0)
  if length and length <= free then return end

  handle:headers():remove('content-length')
  local room, is_cut
  for chunk in handle:bodyChunks() do
    free = free - chunk:length()
    if is_cut then
      chunk:setBytes('')
    elseif free < 0 and not room then
      room = reserve(length or LARGEST)
      is_cut = not room
      if is_cut then chunk:setBytes(CUT_OFF) end
    end
  end
  if room then on_their_way[room] = nil end
end
