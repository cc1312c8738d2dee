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
-- A counter is 'c' and a CELL, or 'w' and one STAMP for each token taken, oldest first.
-- Numbers are packed as doubles, because Lua prints only 14 of their digits.
local CHARGE = '>I4BBBdddd' -- key's index, is last, mode, is cell, size, step, unit, cost
local OVERRIDE = '>Bdddd' -- is cell, size, step, unit, when it expires
local VERDICT = '>ddddd' -- wait, remaining, reset, size, span
local CELL = '>ddd' -- at, debt, unit
local STAMP = '>d'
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

-- Each algorithm has `load`, which turns a stored value into its state at `now`, and `wait`, `take`
-- and `usage`. Usage carries over when a limit's quota or algorithm changes.
local cell, window = {}, {}

function cell.load(stored, size, step, unit)
  if not stored then return 0, now end
  local at, debt, old_unit
  if stored:byte() == CELL_MARK then
    at, debt, old_unit = read(CELL, stored, 2)
    if old_unit ~= unit then debt = ceil(debt / old_unit * unit) end
  else
    local count = (#stored - 1) / 8
    at, debt = stamp(stored, count), count * unit
  end
  return max(0, min(debt, size * unit) - max(0, now - at) * step), max(at, now)
end

function cell.wait(debt, room, step, unit)
  return ceil(max(0, debt - room * unit) / step)
end

function cell.take(debt, at, cost, unit)
  debt = debt + cost * unit
  return debt, 'c' .. pack(CELL, at, debt, unit)
end

function cell.usage(debt, size, step, unit)
  return ceil(debt / unit), ceil(debt / step), ceil(size * unit / step)
end

function window.load(stored, size, _, period)
  if not stored then return 'w', now end
  if stored:byte() == CELL_MARK then
    local at, debt, unit = read(CELL, stored, 2)
    stored = 'w' .. pack(STAMP, at):rep(min(ceil(debt / unit), size))
  end
  local count = (#stored - 1) / 8
  local live, beyond = 1, count + 1
  while live < beyond do
    local middle = (live + beyond - (live + beyond) % 2) / 2
    if stamp(stored, middle) + period <= now then live = middle + 1 else beyond = middle end
  end
  if live > count then return 'w', now end
  -- The log stays sorted even if the clock steps back.
  local at = max(now, stamp(stored, count))
  return live == 1 and stored or 'w' .. stored:sub(live * 8 - 6), at
end

function window.wait(log, room, _, period)
  local excess = (#log - 1) / 8 - room
  return excess > 0 and stamp(log, excess) + period - now or 0
end

function window.take(log, at, cost)
  log = log .. pack(STAMP, at):rep(cost)
  return log, log
end

function window.usage(log, _, _, period)
  local count = (#log - 1) / 8
  return count, count > 0 and stamp(log, count) + period - now or 0, period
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

  local kind = is_cell == 1 and cell or window
  local state, at = kind.load(values[key_index], size, step, unit)
  if mode == DEBT then cost = min(cost, max(0, size - kind.usage(state, size, step, unit))) end
  local wait = cost > size and -1 or kind.wait(state, size - cost, step, unit)
  if wait ~= 0 and mode == ENFORCED then admitted = false end
  count = count + 1
  request[count] = { key_index, kind, state, at, wait, size, step, unit, cost }

  if last == 1 then
    for i = 1, count do
      key_index, kind, state, at, wait, size, step, unit, cost = unpack(request[i])
      local takes = admitted and wait == 0 and cost > 0
      if takes then state, values[key_index] = kind.take(state, at, cost, unit) end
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
