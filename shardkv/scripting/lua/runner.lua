-- What Python calls: compile, load a library, run, forget.
local errors, globals, reply = require("errors"), require("globals"), require("reply")
local host, library = require("host"), require("library")
local names, hand_over, for_functions = globals.names, reply.hand_over, host.for_functions
local type, select, unpack, xpcall, rawget = type, select, unpack, xpcall, rawget

names.redis = require("readonly").view(require("redis").running)

local CHUNK_NAME = for_functions and "@user_function" or "@user_script"
local runner = {}
-- Functions stay on this side, by number: Python has only so many spare references.
local programs, last_number = {}, 0
-- The run in progress. Lua 5.1's xpcall passes no arguments.
local program, keys, arguments, protocol

local function keep(program)
  last_number = last_number + 1
  programs[last_number] = program
  return last_number
end

function runner.forget(number)
  programs[number] = nil
end

function runner.collect()
  reply.abandon()
  library.close()
  names.KEYS, names.ARGV, program, keys, arguments = nil
  collectgarbage()
end

function runner.compile(source)
  local chunk, problem = globals.compile(source, CHUNK_NAME)
  return chunk and keep(chunk) or problem
end

local function describe(problem)
  local frame = errors.script_frame() or {
    source = CHUNK_NAME,
    short_src = CHUNK_NAME:sub(2),
    currentline = math.max(1, require("debug").getinfo(program, "S").linedefined),
  }
  local report = { place = frame.source .. ":" .. frame.currentline, counted = false }
  if type(problem) == "table" then
    report.message = errors.as_string(rawget(problem, "err")) or "ERR unknown error"
    report.counted = rawget(problem, "ignore_error_stats_update") == true
  else
    -- Lua's own functions blame their caller, which may be one of our wrappers.
    local text = tostring(problem)
    local unplaced = text:match("^shardkv:%d+: (.*)")
    report.message = "ERR " .. (unplaced and errors.position(frame) .. unplaced or text)
  end
  return report
end

-- Lua runs no handler when memory or the handler's own stack runs out.
local function failure(report)
  reply.abandon()
  if type(report) ~= "table" then return "ERR " .. report, false, false end
  return report.message, report.counted, report.place
end

local function invoke()
  if for_functions then return hand_over(program(keys, arguments), protocol) end
  return hand_over(program(), protocol)
end

local function finish(ok, ...)
  if ok then return ... end
  return host.FAILED, failure(...)
end

local function run_with_tables(number, client_protocol, key_list, argument_list)
  program, protocol = programs[number], client_protocol
  if for_functions then
    keys, arguments = key_list, argument_list
  else
    names.KEYS, names.ARGV = key_list, argument_list
  end
  return finish(xpcall(invoke, describe))
end
runner.run_with_tables = run_with_tables

function runner.run(number, client_protocol, key_count, first, ...)
  if key_count == 1 then return run_with_tables(number, client_protocol, { first }, { ... }) end
  local words = first and { first, ... } or {}
  if key_count == 0 then return run_with_tables(number, client_protocol, {}, words) end
  local key_list = { unpack(words, 1, key_count) }
  return run_with_tables(number, client_protocol, key_list, { select(key_count, ...) })
end

-- Hands each registered function to the host. Returns nothing, or an error message.
function runner.load_library(number)
  program, programs[number] = programs[number], nil
  local ok, result = xpcall(function() return library.open(program) end, describe)
  library.close()
  if not ok then return (failure(result)) end
  for _, entry in ipairs(result) do
    host.register(keep(entry.callback), entry.function_name, entry.description, entry.flags)
  end
end

return runner
