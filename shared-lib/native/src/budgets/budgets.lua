-- Byte budgets, for the script that follows.

local INLINE_BYTES, inline_left = 16384, 1048576

-- Whether a value may go in this script's reply. If not, the script returns its size.
local function fits_inline(size)
  if size > INLINE_BYTES or size > inline_left then return false end
  inline_left = inline_left - size
  return true
end

-- The server's own count, so it holds for any number of replicas and namespaces, and never drifts.
local memory
local function server_memory()
  if not memory then
    local info = redis.pcall('INFO', 'memory')
    if type(info) ~= 'string' then info = '' end
    local function field(name)
      local _, last = info:find('\n' .. name .. ':', 1, true)
      return last and info:match('^[%w-]+', last + 1)
    end
    local function number(name) return tonumber(field(name) or 0) or 0 end
    memory = {
      used = number('used_memory') - number('mem_not_counted_for_evict'),
      max = number('maxmemory'),
      system = number('total_system_memory'),
      evicts = field('maxmemory_policy') ~= 'noeviction',
    }
  end
  return memory
end

local function take_memory(size, ceiling)
  if memory.used + size > ceiling then return false end
  memory.used = memory.used + size
  return true
end

-- For a value that Weir can do without. Up to 1 KB it may fill 60% of the memory, and each doubling
-- takes 2.5 points off that, so larger values always leave room for smaller ones.
local function may_keep_optional(size)
  local capacity = server_memory().max
  if capacity == 0 then
    capacity = memory.system > 0 and memory.system or math.huge
    -- A container's limit does not show here, so large values assume a modest one.
    if size > INLINE_BYTES then capacity = math.min(capacity, 2 ^ 30) end
  end
  local doublings = math.log(math.max(size / 1024, 1)) / math.log(2)
  return take_memory(size, capacity * (0.6 - 0.025 * doublings))
end

-- For a value that is kept nowhere else. It may fill a share of the memory that falls from `light`
-- to `heavy` as `weight`, the bytes that its caller has stored lately, nears a twentieth of it.
local function may_keep_required(size, weight, light, heavy)
  -- A server that evicts may be full all the time, and still takes writes.
  if server_memory().max == 0 or memory.evicts then return true end
  local heaviness = math.min(1, 20 * weight / memory.max)
  return take_memory(size, memory.max * (light - (light - heavy) * heaviness))
end

