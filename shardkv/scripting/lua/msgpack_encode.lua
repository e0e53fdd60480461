-- Lua values to MessagePack, as cmsgpack writes it.
local errors, pieces, pack_number = require("errors"), require("pieces"), require("host").pack_number
local type, next, select, char, concat = type, next, select, string.char, table.concat
local spare, extent, MOST_LEFT_BEHIND = pieces.spare, pieces.extent, pieces.MOST_LEFT_BEHIND

-- Deeper tables are packed as nil, which is how a cycle ends.
local DEEPEST, NIL = 16, "\192"
local KNOWN, remember = pieces.memory()
local ARRAY_HEADERS, MAP_HEADERS = {}, {}
for size = 0, 15 do
  ARRAY_HEADERS[size], MAP_HEADERS[size] = char(0x90 + size), char(0x80 + size)
end

-- A number of 16 bits after `marker`, or one of 32 bits after the next marker.
local function wide(marker, number)
  local d = number % 256
  number = (number - d) / 256
  if number < 256 then return char(marker, number, d) end
  local c = number % 256
  number = (number - c) / 256
  local b = number % 256
  return char(marker + 1, (number - b) / 256, b, c, d)
end

-- Nil for a table.
local function scalar_bytes(value)
  local kind = type(value)
  if kind == "table" then return nil end
  if kind == "number" then
    if value >= 256 and value < 2 ^ 32 and value % 1 == 0 then return wide(0xcd, value) end
    local packed = pack_number(value) or errors.no_memory()
    return value == value and remember(value, packed) or packed
  end
  if kind == "string" then
    local length = #value
    if length < 32 then return remember(value, char(0xa0 + length) .. value) end
    return (length < 256 and char(0xd9, length) or wide(0xda, length)) .. value
  end
  if kind == "boolean" then return remember(value, value and "\195" or "\194") end
  return NIL
end

-- These put a table into `parts` from `header` on, and return the last place that it takes.
local pack_table

local function pack_map(subject, parts, header, depth)
  local last, size = header, 0
  for key, member in next, subject do
    last, size = last + 1, size + 1
    local packed = KNOWN[key] or scalar_bytes(key)
    if packed then parts[last] = packed else last = pack_table(key, parts, last, depth + 1) end
    last = last + 1
    packed = KNOWN[member] or scalar_bytes(member)
    if packed then parts[last] = packed else last = pack_table(member, parts, last, depth + 1) end
  end
  parts[header] = MAP_HEADERS[size] or wide(0xde, size)
  return last
end

local function pack_by_extent(subject, parts, header, depth)
  local size, highest = extent(subject)
  if not size or size ~= highest then return pack_map(subject, parts, header, depth) end
  local last = header
  for index = 1, size do
    local item = subject[index]
    last = last + 1
    local packed = KNOWN[item] or scalar_bytes(item)
    if packed then parts[last] = packed else last = pack_table(item, parts, last, depth + 1) end
  end
  parts[header] = ARRAY_HEADERS[size] or wide(0xdc, size)
  return last
end

function pack_table(subject, parts, header, depth)
  parts[header] = NIL
  if depth > DEEPEST then return header end
  local size = 0
  for key, item in next, subject do
    size = size + 1
    local packed = key == size and (KNOWN[item] or scalar_bytes(item))
    if not packed then
      if type(key) ~= "number" then return pack_map(subject, parts, header, depth) end
      return pack_by_extent(subject, parts, header, depth)
    end
    parts[header + size] = packed
  end
  parts[header] = ARRAY_HEADERS[size] or wide(0xdc, size)
  return header + size
end

local function pack(...)
  local total, value = select("#", ...), ...
  if total ~= 1 then
    if total == 0 then errors.bad_argument(0, "pack", "MessagePack pack needs input.") end
    local each = { ... }
    for index = 1, total do each[index] = pack(each[index]) end
    return concat(each)
  end
  if type(value) ~= "table" then return scalar_bytes(value) end
  local parts = spare.list
  local packed = concat(parts, "", 1, pack_table(value, parts, 1, 1))
  if #packed > MOST_LEFT_BEHIND then spare.list = nil end
  return packed
end

return pack
