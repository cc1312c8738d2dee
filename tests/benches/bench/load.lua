-- Sends one request over and over, each time with the next number.
--
-- args[1]   a file with the request; `<n>` is the number, and `<n100>` its remainder by 100
-- args[2]   the first number

local format, tail
local moduli, values = {}, {}

function init(args)
  local template = assert(io.open(args[1], 'rb')):read('*a')
  number = tonumber(args[2])
  -- Only the start is formatted, because a body can be large.
  local head = template:match('^.*<n%d*>') or ''
  tail = template:sub(#head + 1)
  format = head:gsub('%%', '%%%%'):gsub('<n(%d*)>', function(modulus)
    moduli[#moduli + 1] = tonumber(modulus) or 2 ^ 53
    return '%d'
  end)
end

function request()
  for i = 1, #moduli do values[i] = number % moduli[i] end
  number = number + 1
  return format:format(unpack(values)) .. tail
end

local only_thread

function setup(thread)
  only_thread = thread
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests":%d,"micros":%d,"refused":%d,"broken":%d,"p50":%d,"p99":%d,"next":%d}',
    summary.requests, summary.duration, errors.status,
    errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50), latency:percentile(99), only_thread:get('number')))
end
