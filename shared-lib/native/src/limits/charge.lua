
-- Applies a batch of requests on Redis's clock. Each is charged to all of its limits, or to none.
-- `decide` in weir-core does the same, and must agree.
--
-- KEYS[1]   the hash of the overrides that release 0.1.0 set: counter key -> OVERRIDE
-- KEYS[2..] the counters, each once
-- ARGV[1]   for each request, a REQUEST and its CHARGEs, each followed by OPTIONS if it has any
-- ARGV[2]   optional: the time in microseconds, in place of Redis's clock
--
-- Returns a VERDICT for each charge, joined, and then '+' if anything was written.
local REQUEST = '>BI2c8I4' -- action, charges, the id of its holds, the lease that it wants or their age
local CHARGE = '>I4BBBdddd' -- key's index, is enforced, has options, algorithm, size, step, unit, cost
local OPTIONS = '>Bdddd' -- settles, excess, ban, delay, saved
local OVERRIDE = '>Bdddd' -- algorithm, size, step, unit, when it expires
-- `used` is a calendar's count, if that may be saved, and otherwise -1. This call added `spent` to it.
local VERDICT = '>dddddddddd' -- status, wait, remaining, reset, size, span, turn, lease, used, spent

local TAKE, LOOK, SETTLE, RENEW, DEBT, RESET = 0, 1, 2, 3, 4, 5
local PASSES, WAITS, NEVER, HELD, UNRESTORED = 0, 1, 2, 3, 4
-- In place of what Postgres has saved of a calendar: it is not to be had, or was not yet looked up.
local UNAVAILABLE, NOT_LOOKED_UP = -1, -2
local ALGORITHMS = { [0] = window, cell, slots, calendar }
local HOLD_TERM, LEASE_HOLD_TERM = 12e6, 2e6
local LEASE_SHARE, MIN_LEASE = 8, 2

local clock = tonumber(ARGV[2])
if not clock then
  local time = redis.call('TIME')
  clock = time[1] * 1000000 + time[2]
end

-- Changes with each restart and failover, after which the data may be old.
local run_id
local function server()
  if not run_id then
    local info = redis.pcall('INFO', 'server')
    run_id = (type(info) == 'string' and info:match('run_id:(%x+)') or 'unknown.'):sub(1, 8)
  end
  return run_id
end

-- By the key's index. `lifetimes` has those that are to be written.
local tallies, extras_of, lifetimes = {}, {}, {}
for first = 2, #KEYS, 1000 do
  local found = redis.call('MGET', unpack(KEYS, first, min(first + 999, #KEYS)))
  for i = 1, #found do tallies[first + i - 1] = found[i] end
end
local has_overrides = redis.call('EXISTS', KEYS[1]) == 1

-- These take a charge, `c`, which also holds its tally as it was last loaded.

local function load(c, at)
  now, c.at = at, at
  c.state, c.kind = c.algorithm.load(tallies[c.key], c.size, c.step, c.unit)
  if not c.state then
    tallies[c.key], c.is_changed = rewind(tallies[c.key]), true
    c.state, c.kind = c.algorithm.load(tallies[c.key], c.size, c.step, c.unit)
  end
end

local function spend(c, cost)
  if cost == 0 then return end
  now, c.is_changed = c.at, true
  if c.algorithm == calendar and c.state.ends == c.unit then c.spent = c.spent + cost end
  c.state, c.kind, tallies[c.key] = c.kind.take(c.state, cost, c.size, c.unit)
end

local function extras_for(c)
  c.extras = c.extras or no_extras()
  extras_of[c.key] = c.extras
  return c.extras
end

local function open(c)
  local key, extras = c.key, extras_of[c.key]
  c.is_changed, c.status, c.wait, c.spent = false, PASSES, 0, 0
  if not extras and tallies[key] and tallies[key]:byte() == EXTRAS_MARK then
    local expired
    extras, tallies[key], expired = unwrap(tallies[key], clock)
    extras_of[key] = extras
    local at = extras.turn
    for _, hold in ipairs(expired or {}) do
      at = max(at, hold[2])
      load(c, at)
      spend(c, hold[1])
    end
  end
  c.extras = extras
  load(c, extras and max(clock, extras.turn) or clock)
end

-- Says whether the calendar's count can be gone by.
local function restore(c, saved)
  local period = c.state
  if saved < 0 then return saved == UNAVAILABLE or period.server == server() end
  if period.server ~= server() then period.restored = clock end
  period.server, c.is_changed = server(), true
  tallies[c.key] = select(3, calendar.take(period, period.ends == c.unit and max(0, saved - period.used) or 0))
  return true
end

local function judge(c, id, turn)
  local room, extras = c.size - c.cost, c.extras
  if room < 0 then return NEVER, 0 end
  now = c.at
  local least = now - clock + c.kind.wait(c.state, room, c.step, c.unit)
  if not extras then return least > c.delay and WAITS or PASSES, least end
  if extras.banned > clock or least > c.delay then return WAITS, max(least, extras.banned - clock) end
  local span = select(3, c.kind.usage(c.state, c.size, c.step, c.unit))
  local held = held_ahead(extras, id, c.algorithm == slots and 1 / 0 or clock + max(turn, c.delay) + span)
  local wait = now - clock + c.kind.wait(c.state, max(0, room - held), c.step, c.unit)
  local is_full = #extras.holds >= MAX_HOLDS * HOLD_BYTES
  if held > room or wait > c.delay or is_full then return HELD, max(wait, 1) end
  return PASSES, wait
end

-- Gives whether the request is admitted, and its turn.
local function judge_all(charges, count, id, known_turn)
  local is_admitted, turn = true, 0
  for i = 1, count do
    local c = charges[i]
    c.status, c.wait = judge(c, id, known_turn)
    if c.enforced == 1 then is_admitted, turn = is_admitted and c.status == PASSES, max(turn, c.wait) end
  end
  return is_admitted, turn
end

local function ban(c, least)
  local extras = extras_for(c)
  if extras.banned <= clock then extras.banned = clock + c.ban end
  c.status, c.wait = WAITS, max(least, extras.banned - clock)
end

local function take(c, id, is_admitted, turn)
  if c.status == PASSES then
    if not is_admitted then return end
    if c.settles then return put_hold(extras_for(c), id, c.cost, clock + turn, HOLD_TERM) end
    if c.wait < turn then return put_hold(extras_for(c), id, c.cost, clock + turn, 0) end
    if c.wait > 0 and c.cost > 0 then
      extras_for(c).turn = clock + c.wait
      load(c, clock + c.wait)
    end
    spend(c, c.cost)
  elseif c.status == WAITS and c.ban > 0 then
    ban(c, c.wait)
  elseif c.status == HELD then
    if c.algorithm == slots and c.ban > 0 then return ban(c, 0) end
    if c.settles and c.delay > 0 then put_hold(c.extras, id, c.cost, clock, HOLD_TERM) end
  end
end

-- Gives what is left, and then the tally's own figures.
local function usage(c)
  now = c.at
  local used, reset, span = c.kind.usage(c.state, c.size, c.step, c.unit)
  return max(0, c.size - used - (c.extras and c.extras.held or 0)), used, reset + now - clock, span
end

local function grant_lease(charges, count, id, lease)
  for i = 1, count do
    local c = charges[i]
    if c.settles or c.status ~= PASSES or c.wait > 0 then return 0 end
    local spare = max(0, usage(c) - (c.extras and c.extras.held or 0))
    if c.cost > 0 then lease = min(lease, math.floor(spare / (LEASE_SHARE * c.cost))) end
  end
  if lease < MIN_LEASE then return 0 end
  for i = 1, count do
    put_hold(extras_for(charges[i]), id, lease * charges[i].cost, clock, LEASE_HOLD_TERM)
  end
  return lease
end

local function settle(c, id, age_ms)
  if c.extras and remove_hold(c.extras, id) then return spend(c, c.cost) end
  -- A calendar is billed, so it takes all of a hold that Redis has lost.
  local is_lost = c.algorithm == calendar and age_ms > 0 and c.state.restored > clock - age_ms * 1000
  spend(c, is_lost and note_once(extras_for(c), id, clock, HOLD_TERM) and c.cost or c.excess)
end

local function apply(c, action, id, age_ms)
  if action == SETTLE then
    settle(c, id, age_ms)
  elseif action == RENEW then
    put_hold(extras_for(c), id, c.algorithm == slots and c.cost or 0, clock, HOLD_TERM)
  elseif action == DEBT then
    spend(c, c.algorithm == calendar and c.cost or min(c.cost, (usage(c))))
  elseif action == RESET then
    tallies[c.key], c.extras = false, no_extras()
    extras_of[c.key] = c.extras
    load(c, clock)
    if c.algorithm == calendar then restore(c, 0) end
  end
end

local requests, offset = ARGV[1], 1
local verdicts, charges = {}, {}
while offset <= #requests do
  local action, count, id, lease
  action, count, id, lease, offset = read(REQUEST, requests, offset)
  local is_restored, is_admitted, turn, age_ms = true, true, 0, lease
  for i = 1, count do
    local c = charges[i] or {}
    charges[i] = c
    local has_options, algorithm, settles, saved
    c.key, c.enforced, has_options, algorithm, c.size, c.step, c.unit, c.cost, offset =
      read(CHARGE, requests, offset)
    c.excess, c.ban, c.delay = 0, 0, 0
    if has_options == 1 then
      settles, c.excess, c.ban, c.delay, saved, offset = read(OPTIONS, requests, offset)
    end

    local override = has_overrides and algorithm < 2 and redis.call('HGET', KEYS[1], KEYS[c.key])
    if override and select(5, read(OVERRIDE, override)) > clock then
      algorithm, c.size, c.step, c.unit = read(OVERRIDE, override)
    end
    c.algorithm, c.settles = ALGORITHMS[algorithm], settles == 1
    open(c)
    if c.algorithm == calendar and not restore(c, saved) then is_restored = false end
  end
  if action <= LOOK then is_admitted, turn = judge_all(charges, count, id, 0) end
  if action == TAKE and is_admitted and turn > 0 then is_admitted, turn = judge_all(charges, count, id, turn) end

  if action ~= TAKE or not (is_restored and is_admitted) then turn, lease = 0, 0 end
  for i = 1, is_restored and count or 0 do
    if action == TAKE then take(charges[i], id, is_admitted, turn) else apply(charges[i], action, id, age_ms) end
  end
  if lease > 0 then lease = grant_lease(charges, count, id, lease) end

  for i = 1, count do
    local c = charges[i]
    local extras, remaining, used, reset, span = c.extras, usage(c)
    if extras then
      local last_hold = extras.holds ~= '' and extras.latest + span - clock or 0
      lifetimes[c.key] = max(last_hold + reset, extras.banned - clock)
    elseif c.is_changed then
      lifetimes[c.key] = reset
    end
    local may_be_saved = c.algorithm == calendar and c.state.ends == c.unit
    verdicts[#verdicts + 1] = pack(VERDICT, is_restored and c.status or UNRESTORED, c.wait, remaining,
      reset, c.size, span, turn, lease, may_be_saved and used or -1, c.spent)
  end
end

for key, lifetime in pairs(lifetimes) do
  local stored = extras_of[key] and wrap(extras_of[key], tallies[key], clock) or tallies[key]
  if stored then
    -- The spare second covers the gap between this clock and the one that expires keys.
    redis.call('SET', KEYS[key], stored, 'PX', string.format('%d', lifetime / 1000 + 1000))
  else
    redis.call('DEL', KEYS[key])
  end
end
if next(lifetimes) then verdicts[#verdicts + 1] = '+' end
return table.concat(verdicts)
