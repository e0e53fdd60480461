-- Lua's standard functions as Redis has them, where LuaJIT's differ or need a guard.
-- A wrapper ends in a tail call if it can, so that errors name the script's line.
local errors, watchdog = require("errors"), require("watchdog")
local enter, leave = watchdog.enter, watchdog.leave
local type, select, tonumber = type, select, tonumber
local find, format, gsub, rep = string.find, string.format, string.gsub, string.rep
local sub, log, sort, tohex = string.sub, math.log, table.sort, bit.tohex

local base, strings, tables, maths, bits = {}, {}, {}, {}, {}

local function before_zero_byte(text)
  local stop = find(text, "\0", 1, true)
  return stop and base.tonumber(sub(text, 1, stop - 1))
end

-- LuaJIT also reads binary numbers, such as 0b11, and does not stop at a zero byte.
function base.tonumber(...)
  local value, radix = ...
  if value == nil or radix and radix ~= 10 then return tonumber(...) end
  local number = tonumber(value)
  if not number then return type(value) == "string" and before_zero_byte(value) or nil end
  if number ~= value and find(value, "^[%s+-]*0[bB]") then return nil end
  return number
end

-- Tuning the collector would outlast the script that did it, and would lift the memory limit.
function base.collectgarbage(option, size)
  if option == "stop" or option == "restart" or option == "setpause" or option == "setstepmul" then
    return 0
  end
  if option ~= nil and option ~= "collect" and option ~= "count" and option ~= "step" then
    option = errors.check_string(option, 1, "collectgarbage")
    errors.bad_argument(1, "collectgarbage", "invalid option '" .. option .. "'")
  end
  return collectgarbage(option, size)
end

function strings.rep(...)
  local text, count = ...
  if type(text) == "number" then text = tostring(text) end
  if type(text) ~= "string" or not tonumber(count) then return rep(...) end
  watchdog.require_room(#text * count)
  return rep(text, count)
end

-- LuaJIT's positions have 32 bits, and a larger one would turn negative. No string is that long,
-- so the largest that fits means the same. string.byte is left alone: a wrapper would more than
-- double its time, and scripts call it for each byte.
local FARTHEST = 2 ^ 31 - 1

local function clamped(position)
  local number = tonumber(position)
  return number and number > FARTHEST and FARTHEST or position
end

function strings.sub(text, first, last)
  if type(first) ~= "number" or first > FARTHEST then first = clamped(first) end
  if last and (type(last) ~= "number" or last > FARTHEST) then last = clamped(last) end
  return sub(text, first, last)
end

function strings.find(text, pattern, first, plain)
  if first and (type(first) ~= "number" or first > FARTHEST) then first = clamped(first) end
  return find(text, pattern, first, plain)
end

function strings.gsub(subject, pattern, replacement, limit)
  if type(replacement) == "string" then return gsub(subject, pattern, replacement, limit) end
  return leave(enter(), gsub(subject, pattern, replacement, limit))
end

local QUOTED = {
  ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\\n", ["\r"] = "\\r", ["\0"] = "\\000",
}

-- Checks each argument as Lua 5.1 does, and quotes those of %q in its way.
local function format_strictly(template, ...)
  local values, count, index = { ... }, select("#", ...), 0
  template = errors.check_string(template, 1, "format")
  template = gsub(template, "%%([-+ #.%d]*)(.?)", function(flags, option)
    if option == "%" and flags == "" then return nil end
    index = index + 1
    if index > count then errors.bad_argument(index + 1, "format", "no value") end
    if option == "s" or option == "q" then
      local text = errors.check_string(values[index], index + 1, "format")
      if option == "s" then return nil end
      values[index] = '"' .. gsub(text, '["\\\n\r%z]', QUOTED) .. '"'
      return "%s"
    end
    if not find(option, "[cdiouxXeEfgG]") then
      errors.fail("invalid option '%" .. option .. "' to 'format'")
    end
    errors.check_number(values[index], index + 1, "format")
  end)
  return format(template, unpack(values, 1, count))
end

-- A cache of the templates that LuaJIT formats as Lua 5.1 does. Each collection empties it.
local ordinary = setmetatable({}, { __mode = "v" })

local function is_ordinary(template)
  if type(template) ~= "string" or find(template, "%%[-+ #.%d]*[aAFpq]") then return false end
  ordinary[template] = {}
  return true
end

local IS_PRINTABLE = { string = true, number = true }

-- LuaJIT's %s takes any value, its %q escapes other bytes, and it has %a, %F and %p.
function strings.format(template, ...)
  if not (ordinary[template] or is_ordinary(template)) then
    return format_strictly(template, ...)
  end
  local values = { ... }
  for index = 1, select("#", ...) do
    if not IS_PRINTABLE[type(values[index])] then return format_strictly(template, ...) end
  end
  return format(template, ...)
end

strings.gfind = string.gmatch

function tables.sort(list, precedes)
  return leave(enter(), sort(list, precedes))
end

function tables.setn()
  errors.fail("'setn' is obsolete")
end

maths.mod = math.fmod

function maths.log(number)
  return log(number)
end

function bits.tohex(value, digits)
  if digits == nil then return tohex(value) end
  digits = bit.tobit(errors.check_number(digits, 2, "tohex"))
  return tohex(value, math.max(-8, math.min(digits, 8)))
end

return { base = base, string = strings, table = tables, math = maths, bit = bits }
