-- The tokens that one key has spent, and when they come back. `Tally` in weir-core does the same
-- arithmetic, and must agree. `holds.lua` and `charge.lua` follow this in one script.
--
-- A tally is stored as one of these. Logs have their oldest entry first.
--   cell      'c' and a CELL, or 'd' while a true cost has taken its debt past its capacity
--   window    'w' and a STAMP for each token, while every request in it has cost 1
--   weighted  'c', a CELL with the newest stamp and the number of tokens, and an ENTRY for each
--             request. Release 0.1.0 takes this for a cell, and so counts every token as the newest.
--   calendar  'q' and a PERIOD
-- Numbers are packed as doubles, because Lua prints only 14 of their digits.
local CELL = '>ddd' -- at, debt, unit
local STAMP = '>d'
local ENTRY = '>dI2' -- stamp, a running count of the tokens before it
local PERIOD = '>dddc8' -- when it ends, used, and when and on which Redis server it was restored
local CELL_BYTES, ENTRY_BYTES = 25, 10
-- The running count wraps, which is harmless because no window holds this many.
local WRAP = 65536
local MAX_DEBT, MAX_USED = 2 ^ 52, 2 ^ 53
local OVERDRAWN_MARK, WINDOW_MARK, CALENDAR_MARK = string.byte('dwq', 1, 3)

local pack, read = struct.pack, struct.unpack
local ceil, max, min = math.ceil, math.max, math.min

-- The time at which a tally is read or written. It is not always the clock's.
local now

local function stamp(log, index)
  return (read(STAMP, log, index * 8 - 6))
end

-- Each kind of tally has `wait`, `take` and `usage`. `load` turns a stored value into its state at
-- `now` and its kind, or gives nothing if it was last used after `now`. `take` gives the new state,
-- its kind, and the value to store. Usage carries over between a cell and a window.
local cell, window, calendar, slots = {}, {}, {}, {}
local weighted_kind

function cell.load(stored, size, step, unit)
  local mark = stored and stored:byte()
  if not mark or mark == CALENDAR_MARK then return 0, cell end
  local at, debt, old_unit
  if mark ~= WINDOW_MARK then
    at, debt, old_unit = read(CELL, stored, 2)
    if old_unit ~= unit then debt = ceil(debt / old_unit * unit) end
  else
    local count = (#stored - 1) / 8
    at, debt = stamp(stored, count), count * unit
  end
  if at > now then return end
  debt = min(debt, mark == OVERDRAWN_MARK and MAX_DEBT or size * unit)
  return max(0, debt - (now - at) * step), cell
end

function cell.wait(debt, room, step, unit)
  return ceil(max(0, debt - room * unit) / step)
end

function cell.take(debt, cost, size, unit)
  debt = min(debt + cost * unit, MAX_DEBT)
  return debt, cell, (debt > size * unit and 'd' or 'c') .. pack(CELL, now, debt, unit)
end

function cell.usage(debt, size, step, unit)
  return ceil(debt / unit), ceil(debt / step), ceil(size * unit / step)
end

function window.load(stored, size, _, period)
  local mark = stored and stored:byte()
  if not mark or mark == CALENDAR_MARK then return 'w', window end
  if mark ~= WINDOW_MARK then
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

-- More than its size would block a window for no longer.
function window.take(log, cost, size)
  cost = min(cost, size, WRAP - 1 - (#log - 1) / 8)
  if cost == 0 then return log, window, #log > 1 and log end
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

  function weighted.take(log, cost, size)
    local _, tokens = read(CELL, log, 2)
    cost = min(cost, size, WRAP - 1 - tokens)
    if cost == 0 then return log, weighted, log end
    if cost == 1 and tokens == entries_in(log) then
      return window.take(weighted.to_window(log), 1, size)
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

-- If this clock is already in the next period, an end that is too late does until another call
-- tells the right one.
function calendar.load(stored, _, start, finish)
  local ends = now < start and start or now < finish and finish or now + 2 * (finish - start)
  local period = { ends = ends, used = 0, restored = 0 }
  if stored and stored:byte() == CALENDAR_MARK then
    local used
    ends, used, period.restored, period.server = read(PERIOD, stored, 2)
    if ends > now then period.ends, period.used = min(ends, period.ends), used end
  end
  return period, calendar
end

function calendar.wait(period, room)
  return period.used > room and period.ends - now or 0
end

function calendar.take(period, cost)
  period.used = min(period.used + cost, MAX_USED)
  return period, calendar, 'q' .. pack(PERIOD, period.ends, period.used, period.restored, period.server or '--------')
end

function calendar.usage(period, _, start, finish)
  return period.used, period.ends - now, finish - start
end

-- A slot is only ever held.
function slots.load() return 0, slots end
function slots.wait() return 0 end
function slots.take() return 0, slots, false end
function slots.usage() return 0, 0, 0 end

-- The same tally, last used now. Without this, a clock that stepped back would stop every refill
-- until it had caught up. The time since the last use is unknown, so it counts as none.
local function rewind(stored)
  local parts = {}
  if stored:byte() ~= WINDOW_MARK then
    local at, debt, unit = read(CELL, stored, 2)
    parts[1] = stored:sub(1, 1) .. pack(CELL, now, debt, unit)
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
