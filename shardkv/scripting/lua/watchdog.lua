-- Bounds a script's time, memory and nesting, and replaces each way of catching an error with one
-- that cannot swallow the end of the script.
local errors, host = require("errors"), require("host")
local must_stop, relocate, sethook = host.must_stop, errors.relocate, require("debug").sethook
local xpcall, type, gcinfo = xpcall, type, gcinfo
local resume, yield, running = coroutine.resume, coroutine.yield, coroutine.running

local INSTRUCTIONS_BETWEEN_CHECKS = 100000
local LIMIT_IN_KB = host.MEMORY_LIMIT / 1024
local STOP = {}
local watchdog = {}

-- Raises the Lua error for an outcome code with which a Python function has failed.
function watchdog.abort(problem, outcome)
  if outcome == host.outcomes.ERROR then errors.fail(problem) end
  if outcome == host.outcomes.NO_ROOM then errors.no_memory() end
  error(STOP)
end

-- Time and memory. One hook serves every coroutine.

local out_of_memory, is_recovering = false, false

local function check()
  if is_recovering then return end
  if must_stop() then error(STOP) end
  -- A table can grow without ever starting the collector.
  if gcinfo() > LIMIT_IN_KB then out_of_memory = true end
  if out_of_memory then errors.no_memory() end
end

local function check_regularly()
  sethook(check, "", INSTRUCTIONS_BETWEEN_CHECKS)
end

local function check_at_once()
  check_regularly()
  check()
end

-- The collector runs a whole cycle as soon as the state has doubled in size, and each cycle
-- finalizes one of these objects. A finalizer cannot raise an error, so it leaves that to the hook.
local sentinel = newproxy(true)
getmetatable(sentinel).__gc = function()
  newproxy(sentinel)
  if gcinfo() > LIMIT_IN_KB / 2 and not is_recovering then
    out_of_memory = true
    sethook(check_at_once, "", 1)
  end
end
newproxy(sentinel)
collectgarbage("setstepmul", 0)
check_regularly()

-- Raises an error unless a string of this size fits in the memory limit.
function watchdog.require_room(bytes)
  if gcinfo() + bytes / 1024 > LIMIT_IN_KB then errors.no_memory() end
end

-- Nesting. LuaJIT does not count the calls that nest on the C stack, which would overflow. These
-- are counted as Lua 5.1 counts them, and as there, a coroutine cannot yield from inside one.

local DEEPEST = 200
local depth, depth_of_coroutine = 0, nil

-- Returns what `leave` needs. If an error comes between the two, its catcher restores the depth.
local function enter()
  if depth >= DEEPEST then error("C stack overflow", 0) end
  depth = depth + 1
  return depth - 1
end
watchdog.enter = enter

function watchdog.leave(outer, ...)
  depth = outer
  return ...
end

-- Resets the depth after an error has ended the script. Returns whether memory has run out.
function watchdog.unwound()
  depth, depth_of_coroutine = 0, nil
  return out_of_memory
end

-- Frees all garbage, between runs. LuaJIT only halves its own buffers in each cycle.
function watchdog.collect()
  is_recovering = true
  repeat
    local before = gcinfo()
    collectgarbage()
  until gcinfo() >= before * 0.9
  watchdog.unwound()
  out_of_memory, is_recovering = false, false
end

-- Check the limits after every caught error, so that pcall cannot swallow a kill. This also covers
-- a hook that failed for lack of stack.
local function after_pcall(outer, ok, ...)
  depth = outer
  if ok then return true, ... end
  check()
  local problem = ...
  return false, type(problem) == "table" and errors.as_string(problem.err) or problem
end

function watchdog.pcall(body, ...)
  return after_pcall(enter(), xpcall(body, relocate, ...))
end

-- The handler runs once the stack has unwound: inside the hook, nothing could interrupt it.
local function after_xpcall(outer, handler, ok, ...)
  depth = outer
  if ok then return true, ... end
  check()
  enter()
  local handled, result = pcall(handler, (...))
  depth = outer
  if handled then return false, result end
  check()
  return false, "error in error handling"
end

function watchdog.xpcall(body, handler)
  return after_xpcall(enter(), handler, xpcall(body, relocate))
end

local function after_resume(outer, outer_coroutine, ok, ...)
  depth, depth_of_coroutine = outer, outer_coroutine
  if not ok then check() end
  return ok, ...
end

function watchdog.resume(thread, ...)
  if type(thread) ~= "thread" then errors.bad_argument(1, "resume", "coroutine expected") end
  local status = coroutine.status(thread)
  if status ~= "suspended" then return false, "cannot resume " .. status .. " coroutine" end
  local outer, outer_coroutine = enter(), depth_of_coroutine
  depth_of_coroutine = depth
  return after_resume(outer, outer_coroutine, resume(thread, ...))
end

-- Scripts run in a main coroutine, which they must take for Lua's main thread. This set has it, and
-- is weak so that one which an error has ended is freed with all that its stack holds.
local is_main = setmetatable({}, { __mode = "k" })
watchdog.is_main = is_main

function watchdog.running()
  local thread = running()
  return not is_main[thread] and thread or nil
end

-- A yield from the main coroutine would pass for the script's end, and the next caller would resume
-- it. The depths alone cannot rule that out, since a stack overflow may skip `after_resume`.
function watchdog.yield(...)
  if is_main[running()] or depth ~= depth_of_coroutine then
    error("attempt to yield across metamethod/C-call boundary", 0)
  end
  return yield(...)
end

local function results_or_raise(ok, ...)
  if ok then return ... end
  if errors.as_string((...)) then errors.fail((...)) end
  error((...), 0)
end

function watchdog.wrap(body)
  if type(body) ~= "function" then errors.bad_argument(1, "wrap", "Lua function expected") end
  local thread = coroutine.create(body)
  return function(...) return results_or_raise(watchdog.resume(thread, ...)) end
end

return watchdog
