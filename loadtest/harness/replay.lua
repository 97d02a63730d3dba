-- A wrk script that sends a file's raw HTTP requests in a cycle. The file stores each request as
-- its length on one line, followed by its bytes.
local requests, last = {}, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do
    requests[#requests + 1] = file:read(tonumber(length))
  end
end

function request()
  last = last % #requests + 1
  return requests[last]
end

function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  io.write(string.format("%f %d %d\n", summary.requests / summary.duration * 1e6, latency:percentile(50), failed))
end
