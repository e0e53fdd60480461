-- The allow-list: everything that a script can name.
local errors, readonly, watchdog = require("errors"), require("readonly"), require("watchdog")
local type, unpack, last_call = type, unpack, require("redis").last_call

local names = {}
local environment = readonly.strict_view(names, { [require("host").LAST_CALL] = last_call })

local BYTECODE_MARK = 27
-- The matcher recurses in C for each item of a pattern, with no check of its own.
local LONGEST_PATTERN = 16384
local MOST_RESULTS = 8000

local function compile(source, chunk_name)
  if source:byte(1) == BYTECODE_MARK then return nil, "loading bytecode is not allowed" end
  -- The parser does not protect its copy of the name from the collector, so hold the same string.
  chunk_name = chunk_name:match("^%Z*")
  if chunk_name == errors.OWN_SOURCE then chunk_name = "=script" end
  local chunk, problem = loadstring(source, chunk_name)
  if not chunk then return nil, problem end
  return setfenv(chunk, environment)
end

function names.loadstring(source, chunk_name)
  source = errors.check_string(source, 1, "loadstring")
  return compile(source, errors.as_string(chunk_name) or source)
end

function names.load(read, chunk_name)
  if type(read) ~= "function" then errors.wrong_type(1, "load", "function", read) end
  local pieces = {}
  for piece in read do
    if piece == "" then break end
    pieces[#pieces + 1] = piece
  end
  return compile(table.concat(pieces), errors.as_string(chunk_name) or "=(load)")
end

-- Tuning the collector would outlast the script that did it.
function names.collectgarbage(option, size)
  if option == "stop" or option == "setpause" or option == "setstepmul" then return 0 end
  return collectgarbage(option, size)
end

-- Lua 5.1 counts the range in a C int, which can overflow.
function names.unpack(list, first, last)
  if not (first or last) then return unpack(list) end
  first = errors.check_integer(first or 1, 2, "unpack")
  last = errors.check_integer(last or #list, 3, "unpack")
  if first > last then return end
  if not (last - first < MOST_RESULTS and first > -2 ^ 31 and last < 2 ^ 31) then
    errors.fail("too many results to unpack")
  end
  return unpack(list, first, last)
end

local function check_pattern(pattern)
  if type(pattern) == "string" and #pattern > LONGEST_PATTERN then
    errors.fail("pattern too complex")
  end
end

local find, match, gmatch, gsub = string.find, string.match, string.gmatch, string.gsub
local strings = {
  find = function(subject, pattern, start, plain)
    if not plain then check_pattern(pattern) end
    return find(subject, pattern, start, plain)
  end,
  match = function(subject, pattern, start)
    check_pattern(pattern)
    return match(subject, pattern, start)
  end,
  gmatch = function(subject, pattern)
    check_pattern(pattern)
    return gmatch(subject, pattern)
  end,
  gsub = function(subject, pattern, replacement, limit)
    check_pattern(pattern)
    return gsub(subject, pattern, replacement, limit)
  end,
}
strings.gfind = strings.gmatch

local function library(original, replacements)
  for name, member in pairs(original) do
    if replacements[name] == nil then replacements[name] = member end
  end
  return readonly.view(replacements)
end

names.string = library(string, strings)
names.table = library(table, { insert = readonly.insert })
names.math = library(math, require("random"))
names.coroutine = library(coroutine, { resume = watchdog.resume, wrap = watchdog.wrap })
names.os = readonly.view({ clock = os.clock })
for _, name in ipairs({ "bit", "cjson", "cmsgpack", "struct" }) do
  names[name] = readonly.view(require(name))
end

local string_metatable = getmetatable("")
string_metatable.__index = strings
string_metatable.__metatable = readonly.view({ __index = names.string })

-- As in current Redis, getfenv, setfenv and newproxy are left out: with them, one script
-- could reach into another.
for name in ([[
  _VERSION assert error gcinfo getmetatable ipairs rawequal select tonumber tostring type
]]):gmatch("%S+") do
  names[name] = _G[name]
end
for _, name in ipairs({ "next", "pairs", "rawget", "rawset", "setmetatable" }) do
  names[name] = readonly[name]
end
names.pcall, names.xpcall, names._G = watchdog.pcall, watchdog.xpcall, environment

return { names = names, environment = environment, compile = compile }
