-- Lua values to MessagePack, as cmsgpack writes it.
local binary, errors, pieces = require("binary"), require("errors"), require("pieces")
local type, next, select, char, concat = type, next, select, string.char, table.concat
local frexp, huge, pack_integer = math.frexp, math.huge, binary.pack_integer
local spare, extent, MOST_LEFT_BEHIND = pieces.spare, pieces.extent, pieces.MOST_LEFT_BEHIND

-- Deeper tables are packed as nil, which is how a cycle ends.
local DEEPEST, NIL = 16, "\192"
local KNOWN, remember = pieces.memory()

local function fixed_headers(marker, count)
  local headers = {}
  for size = 0, count - 1 do headers[size] = char(marker + size) end
  return headers
end

local MAP_HEADERS, ARRAY_HEADERS = fixed_headers(0x80, 16), fixed_headers(0x90, 16)
local STRING_HEADERS = fixed_headers(0xa0, 32)

-- A number of 16 bits after `marker`, or one of 32 bits after the next marker.
local function wide(marker, number)
  if number >= 2 ^ 16 then return char(marker + 1) .. pack_integer(number, 4) end
  local low = number % 256
  return char(marker, (number - low) / 256, low)
end

-- A float has 24 significant bits, none of them below 2^-149 or above 2^127.
local function fits_a_float(value)
  local fraction, exponent = frexp(value)
  if fraction * 2 ^ 24 % 1 ~= 0 then return value == huge or value == -huge end
  return exponent <= 128 and value * 2 ^ 149 % 1 == 0
end

local function number_bytes(value)
  if value % 1 ~= 0 or value >= 2 ^ 63 or value < -2 ^ 63 then
    if fits_a_float(value) then return "\202" .. binary.pack_float(value, 4) end
    return "\203" .. binary.pack_float(value, 8)
  end
  if value >= -32 and value < 128 then return char(value % 256) end
  if value > 0 then return value < 256 and char(0xcc, value) or "\207" .. pack_integer(value, 8) end
  local marker, size = 0xd0, 1
  while value < -256 ^ size / 2 do marker, size = marker + 1, size * 2 end
  return char(marker) .. pack_integer(value, size)
end

-- Nil for a table.
local function scalar_bytes(value)
  local kind = type(value)
  if kind == "table" then return nil end
  if kind == "string" then
    local length = #value
    if length < 32 then return remember(value, STRING_HEADERS[length] .. value) end
    return (length < 256 and char(0xd9, length) or wide(0xda, length)) .. value
  end
  if kind == "number" then
    if value >= 256 and value < 2 ^ 32 and value % 1 == 0 then return wide(0xcd, value) end
    return value == value and remember(value, number_bytes(value)) or number_bytes(value)
  end
  if kind == "boolean" then return remember(value, value and "\195" or "\194") end
  return NIL
end

-- These two put a table into `parts` from `header` on, and return the last place that it takes.
local pack_table

local function pack_by_extent(subject, parts, header, depth)
  local size, highest = extent(subject)
  if not size or size ~= highest then return pack_table(subject, parts, header, depth, true) end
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

function pack_table(subject, parts, header, depth, is_map)
  parts[header] = NIL
  if depth > DEEPEST then return header end
  local size, known = 0, KNOWN
  if #subject ~= 0 and not is_map then
    for key, item in next, subject do
      size = size + 1
      local packed = known[item] or key == size and scalar_bytes(item)
      if key ~= size or not packed then return pack_by_extent(subject, parts, header, depth) end
      parts[header + size] = packed
    end
    parts[header] = ARRAY_HEADERS[size] or wide(0xdc, size)
    return header + size
  end
  local last = header
  for key, member in next, subject do
    size = size + 1
    last = last + 1
    local packed = known[key] or scalar_bytes(key)
    if packed then parts[last] = packed else last = pack_table(key, parts, last, depth + 1) end
    last = last + 1
    packed = known[member] or scalar_bytes(member)
    if packed then parts[last] = packed else last = pack_table(member, parts, last, depth + 1) end
  end
  parts[header] = size == 0 and ARRAY_HEADERS[0] or MAP_HEADERS[size] or wide(0xde, size)
  return last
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
