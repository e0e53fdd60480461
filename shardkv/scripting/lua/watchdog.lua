-- Lets the host stop a script, and replaces each way of catching an error with one that
-- cannot swallow the stop.
local errors, host = require("errors"), require("host")
local must_stop = host.must_stop
local sethook = require("debug").sethook
local pcall, type, resume = pcall, type, coroutine.resume

local INSTRUCTIONS_BETWEEN_CHECKS = 100000
local STOP = {}
local watchdog = {}

-- For a request that Python could not carry out.
function watchdog.abort(problem, outcome)
  if outcome == host.outcomes.ERROR then errors.fail(problem) end
  if outcome == host.outcomes.NO_ROOM then errors.no_memory() end
  error(STOP)
end

local function check()
  if must_stop() then error(STOP) end
end
sethook(check, "", INSTRUCTIONS_BETWEEN_CHECKS)

-- Checking after every caught error also covers a hook that had no stack or memory to run in.
local function after_pcall(ok, ...)
  if ok then return true, ... end
  check()
  local problem = ...
  return false, type(problem) == "table" and errors.as_string(problem.err) or problem
end

function watchdog.pcall(...)
  return after_pcall(pcall(...))
end

-- The handler runs once the stack has unwound: inside the hook, nothing could interrupt it.
local function after_xpcall(handler, ok, ...)
  if ok then return true, ... end
  check()
  local handled, result = pcall(handler, (...))
  if handled then return false, result end
  check()
  return false, "error in error handling"
end

function watchdog.xpcall(body, handler)
  return after_xpcall(handler, pcall(body))
end

local function after_resume(thread, ...)
  sethook(thread)
  check()
  return ...
end

-- Each coroutine has a hook of its own.
function watchdog.resume(thread, ...)
  if type(thread) ~= "thread" then errors.bad_argument(1, "resume", "coroutine expected") end
  local status = coroutine.status(thread)
  if status ~= "suspended" then return false, "cannot resume " .. status .. " coroutine" end
  sethook(thread, check, "", INSTRUCTIONS_BETWEEN_CHECKS)
  return after_resume(thread, resume(thread, ...))
end

local function results_or_raise(ok, ...)
  if not ok then error((...), 0) end
  return ...
end

function watchdog.wrap(body)
  local thread = coroutine.create(body)
  return function(...) return results_or_raise(watchdog.resume(thread, ...)) end
end

return watchdog
