-- A script's result on its way to Python.
local host, pieces = require("host"), require("pieces")
local type, next, rawget, unpack, gsub, format =
  type, next, rawget, unpack, string.gsub, string.format
local real_metatable = require("debug").getmetatable
local PLAIN_ARRAY, ENCODED = host.PLAIN_ARRAY, host.ENCODED

-- Python copies each item, even if they are all one string, so its share is bounded here.
local MOST_PLAIN_ITEMS, MOST_PLAIN_BYTES = 4000, 2 ^ 20
local DEEPEST = 1000
local parts, count, resp3, errors_counted

local BULK_HEADERS = pieces.remembered(function(size) return format("$%d\r\n", size) end)
local ARRAY_HEADERS = pieces.remembered(function(size) return format("*%d\r\n", size) end)

local function one_line(text)
  return (gsub(text, "[\r\n]", " "))
end

local function add(part)
  count = count + 1
  parts[count] = part
end

local function add_bulk(text, marker)
  parts[count + 1], parts[count + 2], parts[count + 3] =
    marker and format(marker, #text) or BULK_HEADERS[#text], text, "\r\n"
  count = count + 3
end

local function add_line_or_bulk(marker, text)
  if resp3 then add(marker .. text .. "\r\n") else add_bulk(text) end
end

local add_value

local function add_entries(entries, with_values, depth)
  add(false)
  local header, size = count, 0
  for key, value in next, entries do
    add_value(key, depth)
    if with_values then add_value(value, depth) end
    size = size + 1
  end
  if resp3 then
    parts[header] = format(with_values and "%%%d\r\n" or "~%d\r\n", size)
  else
    parts[header] = ARRAY_HEADERS[with_values and size * 2 or size]
  end
end

local function without_metatable(value)
  local copy = {}
  for key, member in next, value do copy[key] = member end
  return copy
end

local function add_verbatim(verbatim)
  local kind, text = rawget(verbatim, "format"), rawget(verbatim, "string")
  if type(kind) ~= "string" or type(text) ~= "string" then return false end
  if resp3 then
    add_bulk((kind .. "   "):sub(1, 3) .. ":" .. text, "=%d\r\n")
  else
    add_bulk(text)
  end
  return true
end

-- Adds a table that stands for something other than an array, if this is one.
local function add_tagged(value, depth)
  if type(value.err) == "string" then
    add("-" .. one_line(value.err) .. "\r\n")
    if depth == 1 then errors_counted = value.ignore_error_stats_update == true end
  elseif type(value.ok) == "string" then
    add(value.ok == "OK" and "+OK\r\n" or "+" .. one_line(value.ok) .. "\r\n")
  elseif type(value.double) == "number" then
    add_line_or_bulk(",", host.format_double(value.double) or error("not enough memory", 0))
  elseif type(value.big_number) == "string" then
    add_line_or_bulk("(", one_line(value.big_number))
  elseif type(value.verbatim_string) == "table" and add_verbatim(value.verbatim_string) then
    return true
  elseif type(value.map) == "table" then
    add_entries(value.map, true, depth)
  elseif type(value.set) == "table" then
    add_entries(value.set, false, depth)
  else
    return false
  end
  return true
end

local function has_tag(value)
  return value.err or value.ok or value.double or value.big_number
    or value.verbatim_string or value.map or value.set
end

local function add_table(value, depth)
  if depth > DEEPEST then return add("-ERR reached lua stack limit\r\n") end
  -- None of the script's code may run once it has returned.
  if real_metatable(value) then value = without_metatable(value) end
  if has_tag(value) and add_tagged(value, depth) then return end
  count = count + 1
  local header, size, item = count, 0, value[1]
  parts[header] = false
  while item ~= nil do
    add_value(item, depth)
    size = size + 1
    item = value[size + 1]
  end
  parts[header] = ARRAY_HEADERS[size]
end

function add_value(value, depth)
  local kind = type(value)
  if kind == "string" then
    add_bulk(value)
  elseif kind == "number" then
    add(format(":%d\r\n", value >= -2 ^ 63 and value < 2 ^ 63 and value or -2 ^ 63))
  elseif kind == "table" then
    add_table(value, depth + 1)
  elseif kind == "boolean" and host.protocol() == 3 then
    add(resp3 and (value and "#t\r\n" or "#f\r\n") or (value and ":1\r\n" or ":0\r\n"))
  elseif value == true then
    add(":1\r\n")
  else
    add(resp3 and "_\r\n" or "$-1\r\n")
  end
end

-- The length of an array that holds only strings and numbers, and is neither empty nor large.
local function plain_length(value)
  if real_metatable(value) or value[1] == nil or has_tag(value) then return nil end
  local size = 0
  for index = 1, MOST_PLAIN_ITEMS do
    local item = value[index]
    if item == nil then return size <= MOST_PLAIN_BYTES and index - 1 end
    local kind = type(item)
    if kind == "string" then
      size = size + #item
    elseif kind ~= "number" then
      return nil
    end
  end
end

local reply = {}

-- Python encodes plain values faster than we can, so they cross as they are.
function reply.hand_over(value, protocol)
  local kind = type(value)
  if kind == "string" or kind == "number" or value == nil then return value end
  local length = kind == "table" and plain_length(value)
  if length then return PLAIN_ARRAY, unpack(value, 1, length) end
  parts, count, resp3, errors_counted = pieces.list(), 0, protocol == 3, false
  add_value(value, 0)
  local encoded = pieces.join(parts, count)
  parts = nil
  return ENCODED, encoded, errors_counted
end

-- Lets go of what an interrupted encoding had gathered.
function reply.abandon()
  parts = nil
end

return reply
