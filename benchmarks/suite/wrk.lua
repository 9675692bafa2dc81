-- Sends the requests in the file named by the first argument, in turn. Each is its length, a newline, its bytes.
local requests, last = {}, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in function() return file:read("*l") end do
    requests[#requests + 1] = file:read(tonumber(length))
  end
end

function request()
  last = last % #requests + 1
  return requests[last]
end

function done(run, latency)
  local errors = run.errors
  print(run.requests, run.duration, latency:percentile(50), latency:percentile(99),
        errors.status, errors.connect + errors.read + errors.write + errors.timeout)
end
