-- Decides a batch of requests on Redis's clock. Each request is charged to all of its limits, or
-- to none. `Counter` in weir-core does the same arithmetic, and must agree.
--
-- KEYS[1]   the hash of overrides: counter key -> OVERRIDE
-- KEYS[2..] the counters, each once
-- ARGV[1]   the charges, request after request, each a CHARGE
-- ARGV[2]   optional: the time in microseconds, in place of Redis's clock
--
-- Returns a VERDICT for each charge, joined, and then '+' if anything was taken. A wait of -1 means
-- never.
--
-- A counter is one of these. Logs have their oldest entry first.
--   cell      'c' and a CELL
--   window    'w' and a STAMP for each token, while every request in it has cost 1
--   weighted  'c', a CELL with the newest stamp and the number of tokens, and an ENTRY for each
--             request. Release 0.1.0 takes this for a cell, and so counts every token as the newest.
-- Numbers are packed as doubles, because Lua prints only 14 of their digits.
local CHARGE = '>I4BBBdddd' -- key's index, is last, mode, is cell, size, step, unit, cost
local OVERRIDE = '>Bdddd' -- is cell, size, step, unit, when it expires
local VERDICT = '>ddddd' -- wait, remaining, reset, size, span
local CELL = '>ddd' -- at, debt, unit
local STAMP = '>d'
local ENTRY = '>dI2' -- stamp, a running count of the tokens before it
local CELL_BYTES, ENTRY_BYTES = 25, 10
-- The running count wraps, which is harmless because no window is this large.
local WRAP = 65536
-- Modes. With neither, a charge is counted but refuses nothing. A debt takes as much as is left.
local ENFORCED, DEBT = 1, 2
local CELL_MARK = string.byte('c')

local pack, read = struct.pack, struct.unpack
local ceil, max, min = math.ceil, math.max, math.min

local now = tonumber(ARGV[2])
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000000 + time[2]
end

local function stamp(log, index)
  return (read(STAMP, log, index * 8 - 6))
end

-- Each kind of counter has `wait`, `take` and `usage`. `load` turns a stored value into its state at
-- `now` and its kind, or gives nothing if it was last used after `now`. `take` gives the new state,
-- its kind, and the value to store. Usage carries over when a limit's quota or algorithm changes.
local cell, window = {}, {}
local weighted_kind

function cell.load(stored, size, step, unit)
  if not stored then return 0, cell end
  local at, debt, old_unit
  if stored:byte() == CELL_MARK then
    at, debt, old_unit = read(CELL, stored, 2)
    if old_unit ~= unit then debt = ceil(debt / old_unit * unit) end
  else
    local count = (#stored - 1) / 8
    at, debt = stamp(stored, count), count * unit
  end
  if at > now then return end
  return max(0, min(debt, size * unit) - (now - at) * step), cell
end

function cell.wait(debt, room, step, unit)
  return ceil(max(0, debt - room * unit) / step)
end

function cell.take(debt, cost, unit)
  debt = debt + cost * unit
  return debt, cell, 'c' .. pack(CELL, now, debt, unit)
end

function cell.usage(debt, size, step, unit)
  return ceil(debt / unit), ceil(debt / step), ceil(size * unit / step)
end

function window.load(stored, size, _, period)
  if not stored then return 'w', window end
  if stored:byte() == CELL_MARK then
    local at, debt, unit = read(CELL, stored, 2)
    if at > now then return end
    if #stored > CELL_BYTES then return weighted_kind().expire(stored, at, debt, period) end
    stored = 'w' .. pack(STAMP, at):rep(min(ceil(debt / unit), size))
  end
  local count = (#stored - 1) / 8
  -- This is `search`, written out because most requests come this way.
  local live, beyond = 1, count + 1
  while live < beyond do
    local middle = (live + beyond - (live + beyond) % 2) / 2
    if stamp(stored, middle) + period <= now then live = middle + 1 else beyond = middle end
  end
  if live > count then return 'w', window end
  if stamp(stored, count) > now then return end
  return live == 1 and stored or 'w' .. stored:sub(live * 8 - 6), window
end

function window.wait(log, room, _, period)
  local excess = (#log - 1) / 8 - room
  return excess > 0 and stamp(log, excess) + period - now or 0
end

function window.take(log, cost)
  if cost > 1 then return weighted_kind().from_window(log, cost) end
  log = log .. pack(STAMP, now)
  return log, window, log
end

function window.usage(log, _, _, period)
  local count = (#log - 1) / 8
  return count, count > 0 and stamp(log, count) + period - now or 0, period
end

-- Built on first use, because Redis makes every function again on every call.
local weighted
function weighted_kind()
  if weighted then return weighted end
  weighted = {}

  local function entry(log, index)
    return read(ENTRY, log, CELL_BYTES + (index - 1) * ENTRY_BYTES + 1)
  end

  local function entries_in(log)
    return (#log - CELL_BYTES) / ENTRY_BYTES
  end

  local function tokens_before(log, index)
    return (select(2, entry(log, index)) - select(2, entry(log, 1))) % WRAP
  end

  -- The first index for which `holds` does, or one past the end.
  local function search(count, holds)
    local low, beyond = 1, count + 1
    while low < beyond do
      local middle = (low + beyond - (low + beyond) % 2) / 2
      if holds(middle) then beyond = middle else low = middle + 1 end
    end
    return low
  end

  function weighted.from_window(log, cost)
    local count = (#log - 1) / 8
    local parts, previous = { 'c' .. pack(CELL, now, count + cost, 1) }, nil
    for i = 1, count do
      local taken = stamp(log, i)
      if taken ~= previous then parts[#parts + 1] = pack(ENTRY, taken, i - 1) end
      previous = taken
    end
    log = table.concat(parts) .. pack(ENTRY, now, count)
    return log, weighted, log
  end

  function weighted.to_window(log)
    local parts = { 'w' }
    for i = 1, entries_in(log) do parts[i + 1] = pack(STAMP, (entry(log, i))) end
    return table.concat(parts)
  end

  function weighted.expire(log, newest, tokens, period)
    if newest + period <= now then return 'w', window end
    local live = search(entries_in(log), function(i) return entry(log, i) + period > now end)
    if live == 1 then return log, weighted end
    local head = 'c' .. pack(CELL, newest, tokens - tokens_before(log, live), 1)
    return head .. log:sub(CELL_BYTES + (live - 1) * ENTRY_BYTES + 1), weighted
  end

  function weighted.wait(log, room, _, period)
    local excess = select(2, read(CELL, log, 2)) - room
    if excess <= 0 then return 0 end
    local stays = search(entries_in(log), function(i) return tokens_before(log, i) >= excess end)
    return entry(log, stays - 1) + period - now
  end

  function weighted.take(log, cost)
    local _, tokens = read(CELL, log, 2)
    if cost == 1 and tokens == entries_in(log) then
      return window.take(weighted.to_window(log), 1)
    end
    local added = pack(ENTRY, now, (select(2, entry(log, 1)) + tokens) % WRAP)
    log = 'c' .. pack(CELL, now, tokens + cost, 1) .. log:sub(CELL_BYTES + 1) .. added
    return log, weighted, log
  end

  function weighted.usage(log, _, _, period)
    local newest, tokens = read(CELL, log, 2)
    return tokens, newest + period - now, period
  end

  return weighted
end

-- The same counter, last used now. Without this, a clock that stepped back would stop every refill
-- until it had caught up. The time since the last use is unknown, so it counts as none.
local function rewind(stored)
  local parts = {}
  if stored:byte() == CELL_MARK then
    local at, debt, unit = read(CELL, stored, 2)
    parts[1] = 'c' .. pack(CELL, now, debt, unit)
    for offset = CELL_BYTES + 1, #stored, ENTRY_BYTES do
      local taken, before = read(ENTRY, stored, offset)
      parts[#parts + 1] = pack(ENTRY, taken - (at - now), before)
    end
  else
    local count = (#stored - 1) / 8
    local ahead = stamp(stored, count) - now
    parts[1] = 'w'
    for i = 1, count do parts[i + 1] = pack(STAMP, stamp(stored, i) - ahead) end
  end
  return table.concat(parts)
end

local values = {}
for first = 2, #KEYS, 1000 do
  local found = redis.call('MGET', unpack(KEYS, first, min(first + 999, #KEYS)))
  for i = 1, #found do values[first + i - 1] = found[i] end
end
local has_overrides = redis.call('EXISTS', KEYS[1]) == 1

local charges, offset = ARGV[1], 1
local verdicts, resets = {}, {}
local request, count, admitted = {}, 0, true
while offset <= #charges do
  local key_index, last, mode, is_cell, size, step, unit, cost
  key_index, last, mode, is_cell, size, step, unit, cost, offset =
    read(CHARGE, charges, offset)

  local override = has_overrides and redis.call('HGET', KEYS[1], KEYS[key_index])
  if override and select(5, read(OVERRIDE, override)) > now then
    is_cell, size, step, unit = read(OVERRIDE, override)
  end

  local load = is_cell == 1 and cell.load or window.load
  local state, kind = load(values[key_index], size, step, unit)
  if not state then
    values[key_index] = rewind(values[key_index])
    redis.call('SET', KEYS[key_index], values[key_index], 'KEEPTTL')
    state, kind = load(values[key_index], size, step, unit)
  end
  if mode == DEBT then cost = min(cost, max(0, size - kind.usage(state, size, step, unit))) end
  local wait = cost > size and -1 or kind.wait(state, size - cost, step, unit)
  if wait ~= 0 and mode == ENFORCED then admitted = false end
  count = count + 1
  request[count] = { key_index, kind, state, wait, size, step, unit, cost }

  if last == 1 then
    for i = 1, count do
      key_index, kind, state, wait, size, step, unit, cost = unpack(request[i])
      local takes = admitted and wait == 0 and cost > 0
      if takes then state, kind, values[key_index] = kind.take(state, cost, unit) end
      local used, reset, span = kind.usage(state, size, step, unit)
      if takes then resets[key_index] = reset end
      verdicts[#verdicts + 1] = pack(VERDICT, wait, max(0, size - used), reset, size, span)
    end
    count, admitted = 0, true
  end
end

for key_index, reset in pairs(resets) do
  -- The spare second covers the gap between this clock and the one that expires keys.
  redis.call('SET', KEYS[key_index], values[key_index], 'PX', string.format('%d', reset / 1000 + 1000))
end
if next(resets) then verdicts[#verdicts + 1] = '+' end
return table.concat(verdicts)
