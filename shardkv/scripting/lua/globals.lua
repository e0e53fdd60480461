-- The allow-list: everything that a script can name.
local errors, readonly, watchdog = require("errors"), require("readonly"), require("watchdog")
local host, standard, new_table = require("host"), require("standard"), require("new_table")
local select = select

-- Copies a list into a table with exactly `count` array slots. Only in such a table does `#` find
-- the last value when a nil comes before it.
local function exactly(count, named, values)
  local exact = new_table(count, named)
  for index = 1, count do exact[index] = values[index] end
  return exact
end

-- What dialect.py's rewritten source calls.
local unlisted = {
  [host.PASS] = function(...) return ... end,
  [host.LIST] = function(...)
    local values, count = { ... }, select("#", ...)
    return #values == count and values or exactly(count, 0, values)
  end,
  [host.ARG] = function(...)
    local count = select("#", ...)
    local values = exactly(count, 1, { ... })
    values.n = count
    return values
  end,
}
local names = {}
local environment = readonly.strict_view(names, unlisted)

-- Takes source that dialect.py has translated.
local function compile(source, chunk_name)
  return loadstring(source, chunk_name, "t", environment)
end

local function translate_and_compile(source, chunk_name)
  chunk_name = chunk_name:match("^%Z*")
  if chunk_name == errors.OWN_SOURCE then chunk_name = "=script" end
  local translated, outcome = host.translate(source, chunk_name)
  if outcome == host.outcomes.ERROR then return nil, translated end
  if outcome then watchdog.abort(translated, outcome) end
  return compile(translated, chunk_name)
end

function names.loadstring(source, chunk_name)
  source = errors.check_string(source, 1, "loadstring")
  return translate_and_compile(source, errors.as_string(chunk_name) or source)
end

function names.load(read, chunk_name)
  if type(read) ~= "function" then errors.wrong_type(1, "load", "function", read) end
  local pieces = {}
  for piece in read do
    if piece == "" then break end
    pieces[#pieces + 1] = piece
  end
  return translate_and_compile(table.concat(pieces), errors.as_string(chunk_name) or "=(load)")
end

-- Copies the listed names into `members`. A list keeps out whatever a later LuaJIT may add.
local function fill(members, original, listed)
  for name in listed:gmatch("%S+") do members[name] = assert(original[name]) end
  return members
end

-- getfenv, setfenv and newproxy are left out, as in current Redis: with them, one script could
-- reach into another.
fill(names, _G, [[
  _VERSION assert error gcinfo getmetatable ipairs rawequal select tostring type unpack
]])
fill(names, standard.base, "collectgarbage tonumber")
fill(names, readonly, "next pairs rawget rawset setmetatable")
fill(names, watchdog, "pcall xpcall")
names._G = environment

local libraries = {
  string = fill(standard.string, string, [[
    byte char dump gmatch len lower match reverse upper
  ]]),
  table = fill(standard.table, table, "concat foreach foreachi getn maxn remove"),
  math = fill(standard.math, math, [[
    abs acos asin atan atan2 ceil cos cosh deg exp floor fmod frexp huge ldexp log10 max min modf
    pi pow rad sin sinh sqrt tan tanh
  ]]),
  bit = fill(standard.bit, bit, "arshift band bnot bor bswap bxor lshift rol ror rshift tobit"),
  coroutine = fill({}, coroutine, "create status"),
  os = fill({}, os, "clock"),
  cjson = require("cjson"),
  cmsgpack = require("cmsgpack"),
  struct = require("struct"),
}
fill(libraries.table, readonly, "insert")
fill(libraries.math, require("random"), "random randomseed")
fill(libraries.coroutine, watchdog, "resume running wrap yield")
for name, members in pairs(libraries) do names[name] = readonly.view(members) end

local string_metatable = getmetatable("")
string_metatable.__index = libraries.string
string_metatable.__metatable = readonly.view({ __index = names.string })

return { names = names, unlisted = unlisted, environment = environment, compile = compile }
