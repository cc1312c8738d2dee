-- A claim's whole life, for rules with `"store": "redis"`. It mirrors the Postgres ledger.
--
-- KEYS  one hash for each operation:
--       state ('running', 'done' or 'released'), owner, fingerprint, credential, claimed and
--       deadline (milliseconds), recovery, released (owners who gave up, joined), note, answer
-- ARGV  nine for each operation: the verb, owner, fingerprint, credential, deadline and ttl in
--       milliseconds, note, answer, the caller's weight in bytes. An absent value is ''.
--       Verbs: 'claim', 'recover', 'complete', 'unknown', 'release', 'extend', 'read', and
--       'forget' and 'forget_done', which delete the owner's unknown or finished claim.
--
-- Returns, for each operation: 1 for a claim that was won afresh, completed or deleted; 0 if Redis had no
-- room for the claim or the answer; nil if the key has no claim or the verb ends a claim; or else
-- { state, owner, fingerprint, credential, claimed, recovery, note, answer or its size,
-- milliseconds to expiry and to the deadline }, where a running claim past its deadline is 'unknown'.
local OWNER_BYTES, MAX_RELEASES, TOMBSTONE_MS = 16, 256, 600000
-- The shares of Redis's memory up to which a light and a heavy caller get new claims, and have
-- answers kept. Claims stop first, and the rest is left to the limits.
local LIGHT_CLAIMS, HEAVY_CLAIMS, LIGHT_ANSWERS, HEAVY_ANSWERS = 0.9, 0.7, 0.95, 0.85

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function digits(number)
  return string.format('%d', number)
end

local described = {}
local function describe(key, in_full)
  local held = redis.call('HMGET', key, 'state', 'owner', 'fingerprint', 'credential', 'claimed',
    'recovery', 'note', 'deadline')
  if not held[1] or held[1] == 'released' then return false end
  local deadline_in = math.max(0, tonumber(held[8]) - now)
  if held[1] == 'running' and deadline_in == 0 then held[1] = 'unknown' end
  local size = redis.call('HSTRLEN', key, 'answer')
  local is_inline = size > 0 and (in_full or not described[key] and fits_inline(size))
  held[8], described[key] = is_inline and redis.call('HGET', key, 'answer') or size, true
  held[9], held[10] = redis.call('PTTL', key), deadline_in
  return held
end

local function run(key, verb, owner, fingerprint, credential, deadline, ttl, note, answer, weight)
  local held = redis.call('HMGET', key, 'state', 'owner', 'released', 'recovery')
  local state, released = held[1], held[3] or ''
  local is_mine = state == 'running' and held[2] == owner
  local gave_up = released:find(owner, 1, true)
  local may_take = (not state or state == 'released') and not gave_up

  local function write(new_state, recovery, expires_in)
    redis.call('HSET', key, 'state', new_state, 'owner', owner, 'fingerprint', fingerprint,
      'credential', credential, 'claimed', digits(now), 'deadline', digits(now + deadline),
      'recovery', recovery, 'note', note, 'answer', answer)
    redis.call('PEXPIRE', key, digits(expires_in))
  end

  -- A settlement sets the expiry anew, because a claim's own is long enough to outlast any request.
  local function settle(...)
    redis.call('HSET', key, ...)
    redis.call('PEXPIRE', key, ttl)
  end

  if verb == 'complete' then
    local is_dropped = (is_mine or may_take) and answer ~= ''
      and not may_keep_required(#answer, weight, LIGHT_ANSWERS, HEAVY_ANSWERS)
    if is_dropped then answer = '' end
    if is_mine then
      settle('state', 'done', 'answer', answer)
    elseif may_take then
      write('done', '0', ttl)
    end
    if is_mine or may_take then return is_dropped and 0 or 1 end
  elseif verb == 'extend' then
    if not is_mine then return false end
    redis.call('HSET', key, 'deadline', digits(now + deadline))
    redis.call('PEXPIRE', key, digits(deadline + ttl))
    return describe(key)
  elseif verb == 'unknown' then
    if may_take then write('running', '0', ttl) end
    if is_mine or may_take then settle('deadline', digits(now)) end
  elseif verb == 'release' then
    -- A release can overtake its own claim, which must then lose.
    redis.call('HSET', key, 'released', (owner .. released):sub(1, OWNER_BYTES * MAX_RELEASES))
    if is_mine and held[4] == '1' then
      -- Releasing a recovery leaves the earlier attempt as unknown as it was.
      settle('deadline', digits(now))
    elseif is_mine or not state then
      write('released', '0', TOMBSTONE_MS)
    end
  elseif verb == 'forget' then
    if is_mine and describe(key)[1] == 'unknown' then return redis.call('DEL', key) end
  elseif verb == 'forget_done' then
    if state == 'done' and held[2] == owner then return redis.call('DEL', key) end
  else
    if verb ~= 'read' and may_take then
      if not may_keep_required(#note, weight, LIGHT_CLAIMS, HEAVY_CLAIMS) then return 0 end
      write('running', '0', deadline + ttl)
      return 1
    end
    local found = describe(key, verb == 'read')
    if verb == 'recover' and not gave_up and found[1] == 'unknown' and found[3] == fingerprint
        and found[4] == credential then
      write('running', '1', deadline + ttl)
      return describe(key)
    end
    return found
  end
  return false
end

local replies = {}
for i, key in ipairs(KEYS) do
  replies[i] = run(key, unpack(ARGV, i * 9 - 8, i * 9))
end
return replies
