-- Lua values to MessagePack, as cmsgpack writes it, but with a map's keys sorted.
local binary, errors, encoding = require("binary"), require("errors"), require("encoding")
local type, select, char = type, select, string.char
local frexp, huge = math.frexp, math.huge
local pack_integer, pack_float = binary.pack_integer, binary.pack_float
local encode, extent, keys_of = encoding.encode, encoding.extent, encoding.keys
local put = require("buffer").new().put

-- Deeper tables are packed as nil, which is how a cycle ends.
local DEEPEST, NIL = 16, "\192"

-- A table of one-byte strings, in which index n has the byte `first` + n.
local function byte_range(first, count)
  local bytes = {}
  for offset = 0, count - 1 do bytes[offset] = char(first + offset) end
  return bytes
end

local BYTES, STRING_HEADERS = byte_range(0, 256), byte_range(0xa0, 32)
local MAP_HEADERS, ARRAY_HEADERS = byte_range(0x80, 16), byte_range(0x90, 16)

-- Encodes `marker` and a 16-bit number or, if it does not fit, the next marker and a 32-bit number.
local function wide(marker, number)
  if number >= 2 ^ 16 then return BYTES[marker + 1] .. pack_integer(number, 4) end
  local low = number % 256
  return char(marker, (number - low) / 256, low)
end

-- A float has 24 significant bits, none of them below 2^-149 or above 2^127.
local function fits_a_float(value)
  local fraction, exponent = frexp(value)
  if fraction * 2 ^ 24 % 1 ~= 0 then return value == huge or value == -huge end
  return exponent <= 128 and value * 2 ^ 149 % 1 == 0
end

local function number_parts(value)
  if value % 1 ~= 0 or value >= 2 ^ 63 or value < -2 ^ 63 then
    if fits_a_float(value) then return "\202", pack_float(value, 4) end
    return "\203", pack_float(value, 8)
  end
  if value >= 2 ^ 32 then return "\207", pack_integer(value, 8) end
  if value >= 256 then return wide(0xcd, value), "" end
  if value >= 128 then return "\204", BYTES[value] end
  if value >= -32 then return BYTES[value % 256], "" end
  local marker, size = 0xd0, 1
  while value < -256 ^ size / 2 do marker, size = marker + 1, size * 2 end
  return BYTES[marker], pack_integer(value, size)
end

local function long_string_header(length)
  return length < 256 and char(0xd9, length) or wide(0xda, length)
end

-- A value's bytes in two parts, or nothing for a table.
local function scalar(value)
  local kind = type(value)
  if kind == "string" then return STRING_HEADERS[#value] or long_string_header(#value), value end
  if kind == "number" then return number_parts(value) end
  if kind == "table" then return end
  if kind == "boolean" then return value and "\195" or "\194", "" end
  return NIL, ""
end

local write_table

local function write(out, value, depth)
  local head, body = scalar(value)
  if head then return put(out, head, body) end
  return write_table(out, value, depth)
end

-- Keys of several types have no order of their own, so the packed pairs are sorted instead.
local function write_mixed_pairs(out, subject, keys, depth)
  local function write_pair(pair, key)
    write(pair, key, depth)
    write(pair, subject[key], depth)
  end
  for index, key in ipairs(keys) do keys[index] = encode(write_pair, key) end
  table.sort(keys)
  for _, pair in ipairs(keys) do put(out, pair) end
end

function write_table(out, subject, depth)
  if depth > DEEPEST then return put(out, NIL) end
  local size, highest = extent(subject)
  if size and size == highest then
    put(out, ARRAY_HEADERS[size] or wide(0xdc, size))
    for index = 1, size do
      local head, body = scalar(subject[index])
      if head then put(out, head, body) else write_table(out, subject[index], depth + 1) end
    end
    return
  end
  local keys, count, are_strings = keys_of(subject)
  put(out, MAP_HEADERS[count] or wide(0xde, count))
  if not are_strings then return write_mixed_pairs(out, subject, keys, depth + 1) end
  for index = 1, count do
    local key = keys[index]
    local key_head = STRING_HEADERS[#key] or long_string_header(#key)
    local head, body = scalar(subject[key])
    if head then
      put(out, key_head, key, head, body)
    else
      write_table(put(out, key_head, key), subject[key], depth + 1)
    end
  end
end

return function(...)
  local total = select("#", ...)
  if total == 1 then return encode(write, (...)) end
  if total == 0 then errors.bad_argument(0, "pack", "MessagePack pack needs input.") end
  local each = { ... }
  for index = 1, total do each[index] = encode(write, each[index]) end
  return table.concat(each)
end
