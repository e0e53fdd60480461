-- What Python calls: compile, load a library, serve, forget.
local errors, globals, result = require("errors"), require("globals"), require("result")
local host, library, watchdog = require("host"), require("library"), require("watchdog")
local names, hand_over, for_functions = globals.names, result.hand_over, host.for_functions
local type, select, unpack, xpcall, rawget = type, select, unpack, xpcall, rawget
local yield = coroutine.yield

names.redis = require("readonly").view(require("redis").running)

local CHUNK_NAME = host.CHUNK_NAME
local runner = { next_piece = result.next_piece, switch_user = require("user_state").switch }
-- Compiled scripts and registered functions. Python knows them by number.
local programs, last_number = {}, 0
-- The program that is running and, if it is a function, its arguments.
local program, function_keys, function_arguments

local function keep(program)
  last_number = last_number + 1
  programs[last_number] = program
  return last_number
end

function runner.forget(number)
  programs[number] = nil
end

function runner.collect()
  result.abandon()
  library.close()
  names.KEYS, names.ARGV, program, function_keys, function_arguments = nil
  watchdog.collect()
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
    report.message = "ERR " .. tostring(errors.relocate(problem))
  end
  return report
end

-- Returns KEYS and ARGV. When there are very many, Python passes two tables and no count.
local function split(key_count, first, ...)
  if not key_count then return first, ... end
  if key_count == 0 then return {}, first and { first, ... } or {} end
  return { unpack({ first, ... }, 1, key_count) }, { select(key_count, ...) }
end

local function receive(number, key_count, first, ...)
  local key_list, argument_list
  if key_count == 1 then
    key_list, argument_list = { first }, { ... }
  else
    key_list, argument_list = split(key_count, first, ...)
  end
  program = programs[number]
  if for_functions then
    function_keys, function_arguments = key_list, argument_list
  else
    names.KEYS, names.ARGV = key_list, argument_list
  end
end

-- The body of the main coroutine, which runs every script. runner.py describes what it yields.
-- It has no local variables, so that it keeps nothing from being collected between two runs.
function runner.serve()
  watchdog.is_main[coroutine.running()] = true
  receive(yield())
  while for_functions do
    receive(yield(hand_over(xpcall(program, describe, function_keys, function_arguments))))
  end
  while true do receive(yield(hand_over(xpcall(program, describe)))) end
end

-- Runs a library's top level and tells Python of each function. Returns nothing, or an error.
function runner.load_library(number)
  program, programs[number] = programs[number], nil
  local ok, loaded = xpcall(library.open, describe, program)
  library.close()
  if not ok then return (result.failure(loaded)) end
  for _, entry in ipairs(loaded) do
    host.register(keep(entry.callback), entry.function_name, entry.description, entry.flags)
  end
end

return runner
