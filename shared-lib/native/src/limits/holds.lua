
-- What a counter has besides its tally: holds, a turn and a ban. `Counter` in weir-core explains them.
--
-- While it has any, it is stored as 'x', an EXTRAS, each HOLD, and then its tally. The holds stay
-- one string, which is taken apart only when one may have run out.
-- last opened, turn, banned until, held, the earliest and latest end, the latest start, bytes of holds
local EXTRAS = '>dddddddI4'
local HOLD, HOLD_BYTES = '>c8ddd', 32 -- id, tokens, from, until
local EXTRAS_MARK = string.byte('x')
local MAX_HOLDS = 20000

local function no_extras()
  return { turn = 0, banned = 0, held = 0, earliest = 1 / 0, latest = 0, last_start = 0, holds = '' }
end

-- Drops the holds that have run out by `clock`, and gives them. `step` moves the others back.
local function sweep(extras, clock, step)
  local kept, expired = {}, {}
  extras.held, extras.earliest, extras.latest = 0, 1 / 0, 0
  for offset = 1, #extras.holds, HOLD_BYTES do
    local id, tokens, starts, ends = read(HOLD, extras.holds, offset)
    ends = ends - step
    if ends <= clock then
      expired[#expired + 1] = { tokens, ends }
    else
      kept[#kept + 1] = pack(HOLD, id, tokens, starts - step, ends)
      extras.held = extras.held + tokens
      extras.earliest, extras.latest = min(extras.earliest, ends), max(extras.latest, ends)
    end
  end
  extras.holds = table.concat(kept)
  return expired
end

-- Gives the extras, the tally, and the holds that have run out.
local function unwrap(stored, clock)
  local extras, opened, bytes, offset = {}
  opened, extras.turn, extras.banned, extras.held, extras.earliest, extras.latest, extras.last_start,
    bytes, offset = read(EXTRAS, stored, 2)
  extras.holds = stored:sub(offset, offset + bytes - 1)
  local step = max(0, opened - clock)
  extras.turn, extras.banned = extras.turn - step, extras.banned - step
  local expired = (step > 0 or extras.earliest <= clock) and sweep(extras, clock, step)
  return extras, offset + bytes <= #stored and stored:sub(offset + bytes), expired
end

local function wrap(extras, tally, clock)
  if extras.holds == '' and extras.turn <= clock and extras.banned <= clock then return tally end
  local turn, banned = extras.turn > clock and extras.turn or 0, extras.banned
  return 'x' .. pack(EXTRAS, clock, turn, banned, extras.held, extras.earliest, extras.latest,
    extras.last_start, #extras.holds) .. extras.holds .. (tally or '')
end

local function find_hold(extras, id)
  local offset = 0
  repeat offset = extras.holds:find(id, offset + 1, true) until not offset or offset % HOLD_BYTES == 1
  return offset
end

-- The tokens of the holds that were placed before this id's, and that start by `horizon`.
local function held_ahead(extras, id, horizon)
  local own, held = find_hold(extras, id), 0
  if not own and extras.last_start <= horizon then return extras.held end
  for offset = 1, (own or #extras.holds) - 1, HOLD_BYTES do
    local _, tokens, starts = read(HOLD, extras.holds, offset)
    if starts <= horizon then held = held + tokens end
  end
  return held
end

-- Makes a hold last for `term` from `starts`. One that is not there is placed, if it has tokens.
local function put_hold(extras, id, tokens, starts, term)
  local ends = starts + term
  local holds, offset = extras.holds, find_hold(extras, id)
  if offset then
    extras.holds = holds:sub(1, offset + 23) .. pack(STAMP, ends) .. holds:sub(offset + HOLD_BYTES)
  elseif tokens > 0 and #holds < MAX_HOLDS * HOLD_BYTES then
    extras.holds, extras.held = holds .. pack(HOLD, id, tokens, starts, ends), extras.held + tokens
    extras.last_start = max(extras.last_start, starts)
  else
    return
  end
  extras.earliest, extras.latest = min(extras.earliest, ends), max(extras.latest, ends)
end

-- Notes an id for `term`, as a hold of nothing. Says whether it was new.
local function note_once(extras, id, clock, term)
  local mark = id:reverse()
  if find_hold(extras, mark) then return false end
  extras.holds = extras.holds .. pack(HOLD, mark, 0, clock, clock)
  put_hold(extras, mark, 0, clock, term)
  return true
end

-- Says whether it was there.
local function remove_hold(extras, id)
  local holds, offset = extras.holds, find_hold(extras, id)
  if not offset then return false end
  extras.held = extras.held - select(2, read(HOLD, holds, offset))
  extras.holds = holds:sub(1, offset - 1) .. holds:sub(offset + HOLD_BYTES)
  return true
end
